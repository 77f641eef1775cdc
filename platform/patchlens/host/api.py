"""The verbs of the command line, for Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import patchlens
import patchlens_store
from patchlens.errors import PatchlensError
from patchlens.host.discovery import declarations
from patchlens.host.stored import Run
from patchlens_store import Store

if TYPE_CHECKING:
    import polars as pl

    from patchlens import Method, Model, Study
    from patchlens.host.discovery.registry import PluginLike

Place = str | os.PathLike[str]
Options = Mapping[str, Any] | None

RUNS = """SELECT run_id, label, method, model, task, status,
    (SELECT count(*) FROM chunks c WHERE c.run_id = r.run_id) || '/' || n_chunks AS chunks,
    strftime(started_at, '%Y-%m-%d %H:%M') AS started_utc FROM runs r ORDER BY started_at"""


def run(
    method: str | type[Method] | Method,
    model: object = None,
    task: object = None,
    *,
    params: Options = None,
    model_options: Options = None,
    task_options: Options = None,
    force: bool = False,
    **lab: Any,
) -> Run:
    """Run a method, or return the stored run. Other keywords are `store`, `device`, `plugins`, `ray` and `workers`."""
    with patchlens.Lab(**lab) as host:
        return host.run(
            method, model, task, params=params, model_options=model_options, task_options=task_options, force=force
        )


def train(
    task: object, out: Place, *, trainer: str = "toy", params: Options = None, task_options: Options = None, **lab: Any
) -> Run:
    """Train a model into the folder `out`, which then works as a model."""
    for name in ("model", "model_options", "ray", "workers"):
        if lab.get(name):
            raise PatchlensError(f"Training makes a new model, in this process, so it takes no `{name}`.")
    with patchlens.Lab(**lab) as host:
        return host.train(task, out, trainer=trainer, params=params, task_options=task_options)


def study(name: Place | type[Study], *, out: Place | None = None, params: Options = None, **lab: Any) -> Path:
    """Run a study, by name or from a TOML file, and return the path of its report."""
    from patchlens.host.grid import run_grid
    from patchlens.host.report import write_report

    with patchlens.Lab(**lab) as host:
        host.out = Path(out or Path("out") / (name.name if isinstance(name, type) else Path(name).stem))
        if not isinstance(name, type) and Path(name).suffix.lower() == ".toml":
            if params:
                raise PatchlensError("A study file takes no --scale or -P: its options are in the file.")
            return write_report(run_grid(host, Path(name)), host.store, host.out)
        chosen: Study = host.configure("study", name if isinstance(name, type) else os.fspath(name), params)
        host.study_name, host.model = chosen.name, host.model or chosen.default_model
        if host.model_options and host.model is None:
            raise PatchlensError(f"-M sets options of --model, and the study {chosen.name} was given none.")
        host.out.mkdir(parents=True, exist_ok=True)
        return write_report(chosen.run(host), host.store, host.out)


def load(model: object, *, device: str | None = None, plugins: Iterable[PluginLike] = (), **options: Any) -> Model:
    """The model object that methods get. The keywords are the model's options, such as `dtype`."""
    from patchlens.host.running.loading import ModelRequest

    return ModelRequest(patchlens.Registry(plugins), model, options, device).model


def open_store(path: Place | None, *, create_missing: bool = False, read_only: bool = False) -> Store:
    return Store(path, create_missing=create_missing, read_only=read_only, declarations=declarations.installed)


def sql(query: str, parameters: Sequence[object] = (), *, store: Place | None = None) -> pl.DataFrame:
    """Query the store, read-only. `parameters` fill each `?`."""
    return open_store(store).sql(query, parameters)


def runs(*, store: Place | None = None) -> pl.DataFrame:
    """The stored runs, oldest first."""
    return sql(RUNS, store=store)


def show(run: str, *, store: Place | None = None, plugins: Iterable[PluginLike] = ()) -> Run:
    """A stored run: by its id or the start of it, by its label, or `last`."""

    @cache
    def producers() -> dict[str, Any]:
        return patchlens.Registry(plugins).producers()

    return Run(open_store(store), run, lambda method: producers().get(method))


def label(run: str, text: str, *, store: Place | None = None) -> None:
    """Give a run a name, which then serves in place of its id."""
    opened = Store(store)
    opened.label(opened.run(run)["run_id"], text)


def delete(*names: str, store: Place | None = None) -> None:
    """Delete runs with all their rows."""
    opened = Store(store)
    for run_id in {opened.run(name)["run_id"] for name in names}:
        opened.delete(run_id)


def export(
    *names: str, out: Place, format: Literal["parquet", "csv"] = "parquet", store: Place | None = None
) -> list[Path]:
    """Write runs (by default all finished ones) to the new folder `out`, one file per table and view."""
    opened = open_store(store)
    chosen = [opened.run(name) for name in names] or opened.records("SELECT run_id FROM runs WHERE status = 'done'")
    return patchlens_store.export(opened, Path(out), [run["run_id"] for run in chosen], format)


def merge(other: Place, *, store: Place | None = None) -> list[str]:
    """Copy in the finished runs of another store, and return the ids of those that were new."""
    source = open_store(other, read_only=True)
    return patchlens_store.merge(open_store(store, create_missing=True), source)
