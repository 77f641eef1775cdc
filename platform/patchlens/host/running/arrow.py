"""A method's row models and rows, in the store's terms."""

from math import prod

import numpy as np
import pyarrow as pa

import patchlens_store
from patchlens.contracts.method import Producer
from patchlens.contracts.options import summary
from patchlens.contracts.rows import GLOSSARY, Row, Rows, View
from patchlens.errors import PatchlensError
from patchlens_store import Column, Declaration, Table

_ARROW_TYPES = {"VARCHAR": pa.string(), "BIGINT": pa.int64(), "DOUBLE": pa.float64(), "BOOLEAN": pa.bool_()}


def table_of(row: type[Row]) -> Table:
    columns = [("run_id", "VARCHAR", GLOSSARY["run_id"]), *row.declaration()]
    return Table(row.table, summary(row) or f"Rows of {row.__name__}.", tuple(Column(*column) for column in columns))


def view_of(view: View) -> patchlens_store.View:
    return patchlens_store.View(view.name, view.comment, view.query, view.comments)


def declaration_of(producer: type[Producer]) -> Declaration:
    return Declaration(producer.name, tuple(map(table_of, producer.tables)), tuple(map(view_of, producer.views)))


def to_arrow(rows: Rows, row: type[Row]) -> pa.Table:
    """Convert each column once, and only then broadcast it. NaN becomes null."""
    columns = {}
    for name, sql_type, _ in row.declaration():
        kind, array = _ARROW_TYPES[sql_type.rstrip("[]")], rows.arrays[name]
        for _ in range(sql_type.count("[]")):
            kind = pa.list_(kind)
        try:
            column = pa.array(array.ravel(), from_pandas=True).cast(kind)
        except (pa.ArrowException, OverflowError) as error:
            raise PatchlensError(f"The column {rows.table}.{name} must hold {sql_type}: {error}") from None
        if array.size != prod(rows.shape):
            column = column.take(np.broadcast_to(np.arange(array.size).reshape(array.shape), rows.shape).ravel())
        columns[name] = column
    return pa.table(columns)
