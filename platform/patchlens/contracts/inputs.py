"""Option types through which one run's results drive another."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, PlainSerializer

from patchlens.contracts.address import Component, from_row, from_text
from patchlens.contracts.options import Resolved, split_commas
from patchlens.contracts.task import Task
from patchlens.errors import PatchlensError


def _query(value: object, lab: Any) -> object:
    if isinstance(value, str) and re.match(r"[\s(]*((select|with|from|values|pivot)\b|--|/\*)", value, re.IGNORECASE):
        return _Rows(lab.option_rows(value))
    return value


class _Rows(list[dict[str, Any]]):
    """What a query gave, as opposed to what a user typed."""


def _component(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError("write heads as text, such as '9.10': as a number, it would equal 9.1")
    if isinstance(value, str | int):
        return from_text(str(value))
    return from_row(value) if isinstance(value, Mapping) else value


def _components(value: Any) -> object:
    rows: Any = _Rows(value.iter_rows(named=True)) if hasattr(value, "iter_rows") else split_commas(value)
    if not isinstance(rows, Iterable):
        return rows
    components = [_component(row) for row in rows]
    if isinstance(rows, _Rows):
        if not rows:
            raise ValueError("the query gave no rows")
        if len({row.get("run_id") for row in rows}) > 1:
            raise ValueError("the query's rows come from several runs: keep to one, with WHERE run_id = ...")
        if twice := next((place for place, count in Counter(components).items() if count > 1), None):
            raise ValueError(
                f"the query gives layer {twice.layer}{'' if twice.index is None else f', unit {twice.index}'} more "
                "than once. Keep to one run, subset and position, or GROUP BY the columns that you select"
            )
    return components


def _task(value: object, lab: Any) -> object:
    if not isinstance(value, str):
        return value
    name, _, rest = (value, "", "") if os.path.isfile(value) else value.partition(":")
    pairs = [part.partition("=") for part in re.split(r",(?=\s*\w+=)", rest) if part]
    options = {key.strip(): text for key, _, text in pairs}
    if len(options) < len(pairs):
        raise PatchlensError(f"{value!r} gives an option twice.")
    return lab.task(name, options)


def _tensor(value: object, lab: Any) -> object:
    if not isinstance(value, str):
        return value
    run, colon, name = value.rpartition(":")
    if not colon:
        raise PatchlensError(f"Name a saved tensor as RUN:name, not {value!r}.")
    return lab.stored(run).tensor(name)


def _describe_task(task: Task | None) -> object:
    return task and {"name": task.name, **task.model_dump(mode="json")}


def _describe_tensor(tensor: torch.Tensor | None) -> object:
    return None if tensor is None else f"tensor{list(tensor.shape)}"


# `9.6,10.0`, or a query with the columns `layer` and, as needed, `head` or `neuron`, `subset`, `site` and `set_name`.
Components = Annotated[tuple[Component, ...], BeforeValidator(_components), Resolved(_query)]
# Any query, as a list of dicts.
Records = Annotated[list[dict[str, Any]], Resolved(_query)]
# Another task: `name` or `name:key=value,key=value`.
OtherTask = Annotated[Task | None, Resolved(_task), PlainSerializer(_describe_task)]
# A tensor that an earlier run saved: `RUN:name`.
SavedTensor = Annotated[torch.Tensor | None, Resolved(_tensor), PlainSerializer(_describe_tensor)]
