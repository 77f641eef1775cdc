"""A query's result as a Polars frame, whatever its types, and a frame as cells of a spreadsheet."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from patchlens_store.schema import quote

if TYPE_CHECKING:
    import polars as pl
    from duckdb import DuckDBPyRelation

# Polars cannot take these types, or takes them for other values. They come as DuckDB writes them.
_FOREIGN = {"bignum", "bit", "geometry", "interval", "time with time zone", "uhugeint", "union", "variant"}
_NESTED = {"array", "list", "map", "struct", "tuple"}


def to_frame(result: DuckDBPyRelation, *, printable: bool) -> pl.DataFrame:
    """With `printable`, whatever JSON, CSV or Python's own dates cannot hold comes as text too."""
    kinds = dict(enumerate(result.types))
    as_text = {i for i, kind in kinds.items() if _needs_text(kind, printable)}
    durations = set() if printable else {i for i, kind in kinds.items() if kind.id == "interval"}
    frame = _fetch(result, as_text - durations, durations)
    if printable and (far := {i for i, column in enumerate(frame) if _has_far_dates(column)}):
        frame = _fetch(result, as_text | far, durations)
    return frame


def _needs_text(kind: Any, printable: bool) -> bool:
    if kind.id not in _NESTED:
        return kind.id in _FOREIGN or (printable and kind.id == "blob")
    parts = [part for _, part in kind.children if not isinstance(part, int)]  # An array also lists its size.
    if printable and kind.id == "map" and parts[0].id != "varchar":
        return True
    return any(_needs_text(part, printable) for part in parts)


def _fetch(result: DuckDBPyRelation, as_text: set[int], durations: set[int]) -> pl.DataFrame:
    import polars as pl

    if as_text or durations:
        # Columns are picked by position, since a query may give two of them one name.
        forms = dict.fromkeys(as_text, "#{}::VARCHAR") | dict.fromkeys(durations, "epoch_us(#{})")
        picks = [f"{forms.get(i, '#{}').format(i + 1)} AS {quote(name)}" for i, name in enumerate(result.columns)]
        result = result.project(", ".join(picks))
    columns = [
        column.cast(pl.Duration("us")) if i in durations else _without_decimals(column)
        for i, column in enumerate(result.pl())
    ]
    return pl.DataFrame(columns)


def _without_decimals(column: pl.Series) -> pl.Series:
    """Sums of integers and literals such as 1.5 arrive as decimals, which few libraries take."""
    import polars as pl

    if not isinstance(column.dtype, pl.Decimal):
        return column
    if column.dtype.scale:
        return column.cast(pl.Float64)
    with suppress(pl.exceptions.InvalidOperationError):
        return column.cast(pl.Int64)
    return column.to_physical()  # As 128-bit integers.


def _has_far_dates(column: pl.Series) -> bool:
    """Whether it has a date outside Python's years 1 to 9999, such as `infinity`."""
    import polars as pl

    if column.dtype == pl.Date:
        days = column.to_physical()
    elif isinstance(column.dtype, pl.Datetime):
        days = column.dt.epoch("d")
    else:
        return False
    return not days.is_between(-719_162, 2_932_896).all()


def spreadsheet_safe(frame: pl.DataFrame) -> pl.DataFrame:
    """Make a frame fit for CSV: lists become JSON, and text that a spreadsheet would run gets a leading apostrophe."""
    import polars as pl

    def guard(text: pl.Series) -> pl.Series:
        number = text.str.contains(r"^-\d+(\.\d+)?$")
        return text.zip_with(number, text.str.replace(r"^(\s*[=+\-@]|[\t\r])", "'$1"))

    columns = []
    for column, name in zip(frame, guard(pl.Series(frame.columns, dtype=pl.String)), strict=True):
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration):
            texts = [v if v is None else json.dumps(v, ensure_ascii=False, default=str) for v in column.to_list()]
            column = pl.Series(texts, dtype=pl.String)
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            column = guard(column.cast(pl.String))
        columns.append(column.alias(name))
    return pl.DataFrame(columns)
