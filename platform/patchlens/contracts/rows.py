"""What a method yields: typed rows and tensors. And the views that summarise them."""

import inspect
import re
import types
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Union, get_args, get_origin

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict

from patchlens.contracts.options import words
from patchlens.errors import PatchlensError, unknown

# Columns with these names need no comment of their own.
GLOSSARY = {
    "run_id": "The run.",
    "example_id": "The example: see `examples`.",
    "subset": "The group of examples, such as a subtask.",
    "site": "The activation site.",
    "layer": "The layer, from 0.",
    "head": "The head, from 0: a key-value head at `k` and `v`, else a query head.",
    "neuron": "The MLP neuron, from 0.",
    "position": "The position, as it was asked for.",
    "token_index": "The token's index, from 0. Null if the position covers several tokens.",
    "value": "The metric.",
    "n": "The number of examples.",
    "mean": "The mean over examples.",
    "stderr": "The standard error of the mean.",
}
_SQL_TYPES = {str: "VARCHAR", int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"}


class Row(BaseModel):
    """One row of a result table. The docstring is the table's comment, and the host adds `run_id`.

    Columns are `str`, `int`, `float`, `bool`, lists of those, or any of them `| None`.
    """

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), defer_build=True)
    table: ClassVar[str]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if "table" not in vars(cls):
            cls.table = words(cls.__name__, "_")
        _check_name(cls.table)
        if "run_id" in cls.model_fields:
            raise PatchlensError(f"{cls.__name__} must not declare run_id: the host adds it.")

    @classmethod
    def declaration(cls) -> list[tuple[str, str, str]]:
        """The name, SQL type and comment of each column."""
        return [
            (
                name,
                _sql_type(spec.annotation, f"{cls.__name__}.{name}"),
                spec.description or GLOSSARY.get(name) or name.replace("_", " ").capitalize() + ".",
            )
            for name, spec in cls.model_fields.items()
        ]

    @classmethod
    def columns(cls, **values: Any) -> "Rows":
        """Many rows at once. Tensors, arrays, lists and single values broadcast against each other, as in NumPy."""
        for name in values.keys() - cls.model_fields.keys():
            raise unknown(f"column of {cls.table}", name, cls.model_fields)
        arrays = {}
        for name, sql_type, _ in cls.declaration():
            if name not in values and cls.model_fields[name].is_required():
                raise PatchlensError(f"Rows of {cls.table} need the column {name!r}.")
            value = values.get(name, cls.model_fields[name].default)
            if sql_type.endswith("[]"):
                items = [None] if value is None else value.tolist() if hasattr(value, "tolist") else value
                arrays[name] = np.fromiter(items, dtype=object, count=len(items))
            elif isinstance(value, torch.Tensor):
                arrays[name] = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
            else:
                arrays[name] = value if isinstance(value, np.ndarray) else np.array(value, dtype=object)
        try:
            shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
        except ValueError:
            shapes = {name: array.shape for name, array in arrays.items() if array.shape}
            raise PatchlensError(f"The columns of {cls.table} do not broadcast: {shapes}.") from None
        return Rows(cls.table, arrays, shape)


@dataclass(frozen=True)
class Rows:
    """Rows of one table, in columns that are not yet broadcast."""

    table: str
    arrays: dict[str, np.ndarray[Any, Any]]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Saved:
    """A tensor to keep with the run. Later runs take it as `RUN:name`."""

    name: str
    tensor: torch.Tensor


class View:
    """A summary over result tables. The query must give `run_id`; the keywords are comments for its columns."""

    def __init__(self, name: str, comment: str, query: str, /, **comments: str) -> None:
        _check_name(name)
        self.name, self.comment, self.query = name, comment, inspect.cleandoc(query)
        self.own_comments, self.comments = comments, GLOSSARY | comments


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise PatchlensError(f"{name!r} cannot name a table: use lower-case letters, digits and underscores.")


def _sql_type(annotation: Any, where: str) -> str:
    origin, arguments = get_origin(annotation), [a for a in get_args(annotation) if a is not type(None)]
    if origin in (Union, types.UnionType) and len(arguments) == 1:
        return _sql_type(arguments[0], where)
    if origin is Literal:
        return _sql_type(type(arguments[0]), where)
    if origin is list:
        return _sql_type(arguments[0], where) + "[]"
    if annotation not in _SQL_TYPES:
        raise PatchlensError(f"{where} has the type {annotation}. Use str, int, float, bool or a list of one.")
    return _SQL_TYPES[annotation]
