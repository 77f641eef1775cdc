"""What the commands share: their options, and how tables are printed."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from patchlens.errors import PatchlensError

app = typer.Typer(
    help="Exact, fast mechanistic interpretability. Every result goes to one DuckDB file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

StorePath = Annotated[Path | None, typer.Option(help="The store. Default: $PATCHLENS_STORE, else ./patchlens.duckdb.")]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", help="A Python file with plugins. Repeatable.")]
ModelName = Annotated[str | None, typer.Option(help="A registered name, a Hugging Face id or a folder.")]
ModelOptions = Annotated[list[str] | None, typer.Option("-M", metavar="KEY=VALUE", help="An option of the model.")]
TaskOptions = Annotated[list[str] | None, typer.Option("-T", metavar="KEY=VALUE", help="An option of the task.")]
Params = Annotated[list[str] | None, typer.Option("-P", metavar="KEY=VALUE", help="An option of what is run.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... Default: a GPU if there is one.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread chunks over a Ray cluster, or `local`.")]
WorkerCount = Annotated[int | None, typer.Option(help="Ray workers. Default: one per GPU, else one per machine.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's id or the start of it, its label, or `last`.")]
RunNames = Annotated[list[str], typer.Argument(metavar="RUN...", help="Ids or labels of runs.")]


def pairs(texts: Sequence[str] | None) -> dict[str, Any]:
    """`key=value` arguments as a dict. The values stay text until their option's type is known."""
    options: dict[str, Any] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or key in options:
            raise PatchlensError(f"The option {key} is given twice." if equals else f"Write {text!r} as key=value.")
        options[key] = value
    return options


def _cell(value: object) -> str:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)  # A prompt must not drive the terminal.


def print_table(records: Sequence[Mapping[str, object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if not records:
        print("(no rows)")
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, value in records[0].items():
        table.add_column(
            Text(_cell(name)), justify="right" if isinstance(value, int | float) else "left", overflow="fold"
        )
    for record in records:
        table.add_row(*(Text(_cell(value)) for value in record.values()))
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_headline(run: Any) -> None:
    records = run.store.sql(run.headline_query(), printable=True).to_dicts()
    used = [name for name in (records or [{}])[0] if any(record[name] is not None for record in records)]
    print(f"run {run.run_id}")
    print_table([{name: record[name] for name in used} for record in records])
