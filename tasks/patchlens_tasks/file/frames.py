"""Rows that a program holds: dicts, or a Polars or pandas frame. Neither library is imported for its sake."""

from collections.abc import Mapping
from typing import Any

from patchlens_tasks.file.record import column_names, indexed

_NARROW_FLOATS = ("float16", "float32")


def rows_of(table: Any) -> Any:
    """A frame as a list of dicts. Anything else is passed on, to be validated as such a list."""
    if hasattr(table, "to_dicts"):
        return polars_rows(table)
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        return _pandas_rows(table)
    return table


def polars_rows(frame: Any) -> list[dict[str, Any]]:
    import polars as pl

    def retyped(kind: Any, wanted: Any) -> Any:
        if isinstance(kind, pl.List | pl.Array):
            return pl.List(retyped(kind.inner, wanted))
        if isinstance(kind, pl.Struct):
            return pl.Struct({field.name: retyped(field.dtype, wanted) for field in kind.fields})
        return wanted if str(kind).lower() in _NARROW_FLOATS else kind

    # By way of its text, a Float32 0.1 stays 0.1. Widened directly, it is 0.10000000149011612.
    for wanted in [{name: retyped(kind, to) for name, kind in frame.schema.items()} for to in (pl.String, pl.Float64)]:
        frame = frame.cast(wanted)
    return list(frame.to_dicts())


def _pandas_rows(frame: Any) -> list[dict[str, Any]]:
    column_names("The frame", frame.columns)
    columns = {str(name): column.array for name, column in frame.items()}
    named_levels = [name for name in frame.index.names if name is not None]
    for name in named_levels:
        columns.setdefault(str(name), frame.index.get_level_values(name).array)
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return rows if named_levels or not rows else indexed(list(frame.index), rows)


def plain(value: Any) -> Any:
    """A value with Python's lists, numbers and None in place of arrays, tensors and pandas' marks for a gap."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if not hasattr(value, "tolist"):
        return value
    kind = str(getattr(value, "dtype", "")).removeprefix("torch.")
    if kind in _NARROW_FLOATS:
        import numpy as np

        return np.array(value.tolist(), dtype=kind).astype(str).astype(float).tolist()
    return plain(value.tolist())
