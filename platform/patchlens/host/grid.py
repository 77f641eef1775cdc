"""A study written as a TOML file: a grid of models, tasks, methods and options."""

import hashlib
import json
import tomllib
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from patchlens.contracts.method import Method, Trainer
from patchlens.contracts.options import explain
from patchlens.contracts.study import Report
from patchlens.errors import PatchlensError, unknown
from patchlens.host.lab import Lab
from patchlens.host.report import report_of_runs
from patchlens.host.running import chunks
from patchlens.host.running.loading import ModelRequest
from patchlens.host.running.requests import check_inputs


class _Block(BaseModel):
    """Any value, an option's too, may be a list: the block stands for every combination."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())
    step: str | None = None
    task: str | list[str] | None = None
    params: dict[str, Any] = {}
    task_options: dict[str, Any] = {}


class _Train(_Block):
    task: str | list[str]
    trainer: str | list[str] = "toy"


class _Run(_Block):
    method: str | list[str]
    model: str | list[str] | None = None
    model_options: dict[str, Any] = {}


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str | None = None
    train: list[_Train] = []
    run: list[_Run] = []


def _combinations(value: object) -> Iterator[Any]:
    if isinstance(value, dict):
        for values in product(*map(_combinations, value.values())):
            yield dict(zip(value, values, strict=True))
    else:
        yield from value if isinstance(value, list) else [value]


def _read(path: Path) -> _File:
    try:
        grid = _File.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        if not isinstance(error, ValidationError):
            raise PatchlensError(f"Could not read {path}: {error}") from None
        for problem in error.errors():
            if problem["type"] == "extra_forbidden":
                keys = {"run": _Run.model_fields, "train": _Train.model_fields}
                known = keys.get(str(problem["loc"][0]), _File.model_fields)
                raise unknown(f"key in {path}", problem["loc"][-1], known) from None
        raise PatchlensError(f"{path}: {explain(error)}") from None
    for block in (*grid.train, *grid.run):
        if not any(True for _ in _combinations(block.model_dump())):
            raise PatchlensError(f"{path} has an empty list, so one of its blocks stands for no runs.")
    if not grid.train and not grid.run:
        raise PatchlensError(f"{path} has no [[run]] or [[train]] block.")
    return grid


def _cells(lab: Lab, block: _Run) -> list[dict[str, Any]]:
    """A block's runs. Where only some of its methods use a model, or a task, the others run without."""
    cells = list(_combinations(block.model_dump()))
    known = lab.registry.all("method")
    for part in ("model", "task"):
        needs = [getattr(known.get(cell["method"]), f"needs_{part}", True) for cell in cells]
        if any(needs):
            without: dict[str, Any] = {part: None, f"{part}_options": {}}
            cells = [cell if needed else cell | without for cell, needed in zip(cells, needs, strict=True)]
    return [cell for i, cell in enumerate(cells) if cell not in cells[:i]]


def run_grid(lab: Lab, path: Path) -> Report:
    grid = _read(path)
    lab.study_name = grid.name or path.stem
    trainings = [cell for block in grid.train for cell in _combinations(block.model_dump())]
    cells = [cell for block in grid.run for cell in _cells(lab, block)]
    for cell in (*trainings, *cells):
        try:
            _validate(lab, cell)
        except PatchlensError as error:
            raise PatchlensError(f"{path}, {cell.get('method') or 'train'}: {error} Nothing was run.") from None
    if lab.model_options and lab.model is None:
        raise PatchlensError(f"-M sets options of --model, and none was given. {path} can give model_options.")
    takes_default = [not cell["model"] and lab.registry.get("method", cell["method"]).needs_model for cell in cells]
    if lab.model is not None and not any(takes_default):
        raise PatchlensError(f"--model would have no effect, since no [[run]] block of {path} lacks a model.")
    lab.out.mkdir(parents=True, exist_ok=True)
    runs = []
    for cell in trainings:
        recipe = {**cell, "step": None, "params": {**cell["params"], "epochs": None}}
        digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:8]
        runs.append(lab.train(out=lab.out / "models" / f"{Path(cell['task']).name}-{digest}", **cell))
    models = [(cell["model"], cell["model_options"]) for cell in cells]
    runs += [lab.run(**cell) for cell in sorted(cells, key=lambda c: models.index((c["model"], c["model_options"])))]
    return report_of_runs(lab.study_name, runs)


def _validate(lab: Lab, cell: dict[str, Any]) -> None:
    kind = "method" if "method" in cell else "trainer"
    plugin: Method | Trainer = lab.configure(kind, cell[kind], cell["params"])
    if isinstance(plugin, Method):
        check_inputs(plugin, cell["model"], cell["model_options"], cell["task"], cell["task_options"])
    if isinstance(plugin, Trainer) or plugin.needs_task:
        if cell["task"] is None:
            raise PatchlensError("It needs a task.")
        chunks.examples_of(lab.task(cell["task"], cell["task_options"]))
    if isinstance(plugin, Method) and plugin.needs_model:
        if (cell["model"] or lab.model) is None:
            raise PatchlensError("It needs a model.")
        shared = {} if cell["model"] else lab.model_options or {}
        ModelRequest(
            lab.registry, cell["model"] or lab.model, {**shared, **cell["model_options"]}, lab.device
        ).resolve()
        if isinstance(metric := getattr(plugin, "metric", None), str):
            lab.registry.get("metric", metric)
