"""Rows that a program holds: dicts, or a Polars or pandas frame. Neither library is imported for its sake."""

from collections.abc import Mapping
from typing import Any

from patchlens_tasks.file.record import INDEX, column_names, indexed

_NARROW_FLOATS = ("float16", "float32")


def rows_of(table: Any) -> Any:
    """A frame as a list of dicts. Anything else is passed on, to be validated as such a list."""
    if hasattr(table, "to_dicts"):
        return polars_rows(table)
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        return _pandas_rows(table)
    return table


def polars_rows(frame: Any) -> list[dict[str, Any]]:
    if INDEX not in frame.columns:
        frame = frame.rename({"__index_level_0__": INDEX}, strict=False)  # As pandas names an index in Parquet.
    rows: list[dict[str, Any]] = frame.to_dicts()
    for name, kind in frame.schema.items():
        if any(narrow in str(kind).lower() for narrow in _NARROW_FLOATS):
            for row in rows:
                row[name] = _polars_value(row[name], kind)
    return rows


def _polars_value(value: Any, kind: Any) -> Any:
    if isinstance(value, list):
        return [_polars_value(item, kind.inner) for item in value]
    if isinstance(value, dict):
        return {field.name: _polars_value(value[field.name], field.dtype) for field in kind.fields}
    name = str(kind).lower()
    return _as_printed(value, name) if name in _NARROW_FLOATS and value is not None else value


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
    return _as_printed(value.tolist(), kind) if kind in _NARROW_FLOATS else plain(value.tolist())


def _as_printed(numbers: Any, kind: str) -> Any:
    """Narrow floats by way of their text, so that a float32 0.1 is 0.1 and not 0.10000000149011612."""
    import numpy as np

    return np.array(numbers, dtype=kind).astype(str).astype(float).tolist()
