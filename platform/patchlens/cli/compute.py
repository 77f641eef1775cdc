"""Commands that compute: run, study and train."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from patchlens.cli import common as c
from patchlens.host import api


@c.app.command()
def run(
    method: Annotated[str, typer.Argument(help="See `patchlens list`.")],
    model: c.ModelName = None,
    task: Annotated[
        str | None,
        typer.Option(help="A registered name, or a .csv, .tsv, .json, .jsonl, .ndjson, .parquet, .xlsx or .txt file."),
    ] = None,
    model_options: c.ModelOptions = None,
    task_options: c.TaskOptions = None,
    params: c.Params = None,
    device: c.Device = None,
    force: Annotated[bool, typer.Option("--force", help="Compute a new run even if one is stored.")] = False,
    store: c.StorePath = None,
    plugins: c.Plugins = None,
    ray: c.Ray = None,
    workers: c.WorkerCount = None,
) -> None:
    """Run a method on a model and a task."""
    done = api.run(
        method,
        model,
        task,
        params=c.pairs(params),
        model_options=c.pairs(model_options),
        task_options=c.pairs(task_options),
        force=force,
        store=store,
        device=device,
        plugins=plugins or (),
        ray=ray,
        workers=workers,
    )
    c.print_headline(done)


@c.app.command()
def study(
    name: Annotated[str, typer.Argument(metavar="NAME_OR_FILE", help="A registered study, or a .toml file.")],
    model: c.ModelName = None,
    scale: Annotated[Literal["quick", "paper"] | None, typer.Option(help="Default: quick.")] = None,
    out: Annotated[Path | None, typer.Option(help="The report's folder. Default: out/NAME.")] = None,
    model_options: c.ModelOptions = None,
    params: c.Params = None,
    device: c.Device = None,
    store: c.StorePath = None,
    plugins: c.Plugins = None,
    ray: c.Ray = None,
    workers: c.WorkerCount = None,
) -> None:
    """Run a chain of methods, and write report.html."""
    report = api.study(
        name,
        out=out,
        params=c.pairs([*(params or ()), *([f"scale={scale}"] if scale else ())]),
        model=model,
        model_options=c.pairs(model_options),
        store=store,
        device=device,
        plugins=plugins or (),
        ray=ray,
        workers=workers,
    )
    print(report)


@c.app.command()
def train(
    task: Annotated[str, typer.Argument(help="A task of token ids, such as knapsack.")],
    out: Annotated[Path, typer.Option(help="The folder for checkpoints, which then works as --model.")],
    epochs: Annotated[int | None, typer.Option(help="Epochs in all, those already in the folder included.")] = None,
    trainer: Annotated[str, typer.Option(help="See `patchlens list`.")] = "toy",
    task_options: c.TaskOptions = None,
    params: c.Params = None,
    device: c.Device = None,
    store: c.StorePath = None,
    plugins: c.Plugins = None,
) -> None:
    """Train a small model on a task."""
    done = api.train(
        task,
        out,
        trainer=trainer,
        params=c.pairs([*(params or ()), *([] if epochs is None else [f"epochs={epochs}"])]),
        task_options=c.pairs(task_options),
        store=store,
        device=device,
        plugins=plugins or (),
    )
    c.print_headline(done)
