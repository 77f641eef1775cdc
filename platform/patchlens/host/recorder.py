"""Writes one run to the store: its start, each chunk while the next is computed, and how it ended."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from math import prod
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyarrow as pa

import patchlens_store
from patchlens.contracts.method import Producer
from patchlens.contracts.options import summary
from patchlens.contracts.rows import GLOSSARY, Row, Rows
from patchlens.errors import PatchlensError
from patchlens.host.chunks import ExampleRow, Outcome
from patchlens_store import Column, Store, StoreError, Table

_ARROW_TYPES = {"VARCHAR": pa.string(), "BIGINT": pa.int64(), "DOUBLE": pa.float64(), "BOOLEAN": pa.bool_()}


class Recorder:
    def __init__(self, store: Store, producer: Producer, run: Mapping[str, Any]) -> None:
        self.store, self.run_id = store, run["run_id"]
        self._rows = {row.table: row for row in producer.tables} | {ExampleRow.table: ExampleRow}
        views = [patchlens_store.View(view.name, view.comment, view.query, view.comments) for view in producer.views]
        self.done, self._tensors, self._audit_error = store.start(run, [_table(row) for row in producer.tables], views)
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._writer.shutdown()
        if error is not None:
            failed = isinstance(error, Exception)
            message = str(error) if isinstance(error, PatchlensError | StoreError) else repr(error)
            # If even this cannot be written, the next to open the store sees the run's lock free and marks it.
            with suppress(StoreError):
                self.store.commit(
                    self.run_id, (), status="failed" if failed else "interrupted", error=message if failed else None
                )

    def commit(self, outcome: Outcome, chunk: int | None, **changes: object) -> None:
        """Start writing a chunk, once the one before it is safe."""
        self.wait()
        by_table: dict[str, list[pa.Table]] = {}
        for rows in outcome.rows:
            by_table.setdefault(rows.table, []).append(_arrow(rows, self._rows[rows.table]))
        tables = [(name, pa.concat_tables(parts)) for name, parts in by_table.items()]
        if twice := self._tensors & outcome.tensors.keys():
            raise PatchlensError(
                f"The tensor {min(twice)!r} was saved twice. Save it in `finish`, or name it by example."
            )
        if outcome.tensors:
            self._tensors |= outcome.tensors.keys()
            tables.append(
                ("tensors", pa.table({"name": list(outcome.tensors), "data": list(outcome.tensors.values())}))
            )
        if outcome.audit_error is not None and outcome.audit_error != self._audit_error:
            changes["audit_error"] = self._audit_error = max(outcome.audit_error, self._audit_error or 0.0)
        mark = None if chunk is None else (chunk, outcome.seconds)
        self._pending = self._writer.submit(self.store.commit, self.run_id, tables, chunk=mark, **changes)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def finish(self, outcome: Outcome) -> None:
        self.commit(outcome, None, status="done")
        self.wait()


def _table(row: type[Row]) -> Table:
    columns = [("run_id", "VARCHAR", GLOSSARY["run_id"]), *row.declaration()]
    return Table(row.table, summary(row) or f"Rows of {row.__name__}.", tuple(Column(*column) for column in columns))


def _arrow(rows: Rows, row: type[Row]) -> pa.Table:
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
