"""Option types through which one run's results drive another."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import BeforeValidator, PlainSerializer

from patchlens.contracts.options import Resolved, split_commas
from patchlens.contracts.task import Task
from patchlens.errors import PatchlensError


class Component(NamedTuple):
    """A head or neuron `index` of a layer, or with no index the layer's whole site; for one subset or for all."""

    layer: int
    index: int | None = None  # type: ignore[assignment]
    subset: str | None = None
    site: str | None = None
    set_name: str | None = None  # To give several sets at once.


def _query(value: object, lab: Any) -> object:
    if isinstance(value, str) and re.match(r"[\s(]*(select|with|from|values|pivot|--)", value, re.IGNORECASE):
        return lab.store.records(value)
    return value


def _component(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError("write heads as text, such as '9.10': as a number, it would equal 9.1")
    if isinstance(value, str | int):
        if not (match := re.fullmatch(r"(\d+)(?:\.(\d+))?", str(value))):
            raise ValueError(f"{value!r} is not a head: write layer.head, such as 9.6, or an SQL query")
        return int(match[1]), match[2] and int(match[2])
    if isinstance(value, Mapping):
        if value.get("layer") is None:
            raise ValueError(f"the query needs a column `layer` without nulls, but gave {dict(value)}")
        index = value["head"] if value.get("head") is not None else value.get("neuron")
        return (
            value["layer"],
            index,
            None if value.get("subset") is None else str(value["subset"]),
            value.get("site"),
            value.get("set_name"),
        )
    return value


def _components(value: Any) -> object:
    parts = value.iter_rows(named=True) if hasattr(value, "iter_rows") else split_commas(value)
    return [_component(part) for part in parts]  # type: ignore[union-attr]


def _task(value: object, lab: Any) -> object:
    if not isinstance(value, str):
        return value
    name, _, rest = value.partition(":")
    pairs = [part.partition("=") for part in re.split(r",(?=\s*\w+=)", rest) if part]
    return lab.registry.task(name, {key.strip(): text for key, _, text in pairs})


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
