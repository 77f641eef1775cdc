"""Writes one run to the store, on another thread: its start, each chunk with its mark, and how it ended.

What comes within a quarter of a second of the last write waits for the next, so a short run is one transaction.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

import pyarrow as pa

from patchlens.contracts.method import Producer
from patchlens.contracts.rows import Row
from patchlens.errors import PatchlensError
from patchlens.host.running.arrow import table_of, to_arrow, view_of
from patchlens.host.running.chunks import ExampleRow, Outcome
from patchlens_store import Progress, Store, StoreError, now

_SECONDS_BETWEEN_WRITES = 0.25
Tables = list[tuple[str, pa.Table]]


@dataclass
class _Batch:
    """What one transaction writes. Each part has rows, and columns of the run's own row."""

    parts: list[tuple[Tables, Mapping[str, Any]]] = field(default_factory=list)
    is_due: threading.Event = field(default_factory=threading.Event)


class Recorder:
    def __init__(self, store: Store, producer: Producer, run_id: str, row: Mapping[str, Any], resume: bool) -> None:
        self.store, self.producer, self.run_id = store, producer, run_id
        self.done, self._tensors, self._audit_error = store.progress(run_id) if resume else Progress(set(), set(), None)
        models: list[type[Row]] = [*producer.tables, ExampleRow]
        self._models = {model.table: model for model in models}
        self._opening = {**row, "status": "running", "error": None, "finished_at": None}
        if resume:
            del self._opening["n_chunks"]  # The stored number may count follow-ups too.
        else:
            self._opening["started_at"] = now()
        self._is_resumed = resume
        self._status: str | None = None  # As last written.
        self._thread, self._lock, self._written_at = ThreadPoolExecutor(1), threading.Lock(), time.monotonic()
        self._batch: _Batch | None = None  # Not yet taken by the thread.
        self._pending: Future[None] | None = None
        self._add([], {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._hurry()
        self._thread.shutdown()
        if error is not None and self._status != "done":
            message = str(error) if isinstance(error, PatchlensError | StoreError) else repr(error)
            end = {"status": "failed", "error": message} if isinstance(error, Exception) else {"status": "interrupted"}
            # If even this cannot be written, the next to open the store sees the run's lock free and marks it.
            with suppress(StoreError):
                self._write(_Batch([([], end | {"finished_at": now()})]))

    def commit(self, outcome: Outcome, chunks: Sequence[int], **columns: object) -> None:
        """Have what some chunks gave written, with their marks. This waits only while earlier ones are written."""
        rows = [(part.table, to_arrow(part, self._models[part.table])) for part in outcome.rows]
        if twice := self._tensors & outcome.tensors.keys():
            raise PatchlensError(
                f"The tensor {min(twice)!r} was saved twice. Save it in `finish`, or name it by example."
            )
        if outcome.tensors:
            self._tensors |= outcome.tensors.keys()
            rows.append(("tensors", pa.table({"name": list(outcome.tensors), "data": list(outcome.tensors.values())})))
        if chunks:
            seconds = [outcome.seconds / len(chunks)] * len(chunks)
            rows.append(("chunks", pa.table({"chunk": chunks, "seconds": seconds})))
        if outcome.audit_error is not None and outcome.audit_error != self._audit_error:
            columns["audit_error"] = self._audit_error = max(outcome.audit_error, self._audit_error or 0.0)
        self._add(rows, columns)

    def wait(self) -> None:
        """Return once all that was committed is in the store."""
        self._hurry()
        if self._pending:
            self._pending.result()

    def finish(self, outcome: Outcome) -> None:
        self.commit(outcome, (), status="done", finished_at=now())
        self.wait()

    def _hurry(self) -> None:
        if batch := self._batch:
            batch.is_due.set()

    def _add(self, rows: Tables, columns: Mapping[str, Any]) -> None:
        with self._lock:
            if self._batch is None:
                self.wait()  # Nothing is written after a write that failed.
                self._batch = _Batch()
                self._pending = self._thread.submit(self._write_when_due, self._batch)
            self._batch.parts.append((rows, columns))  # In one step, so that Ctrl-C cannot part rows from their mark.

    def _write_when_due(self, batch: _Batch) -> None:
        batch.is_due.wait(self._written_at + _SECONDS_BETWEEN_WRITES - time.monotonic())
        with self._lock:
            self._batch, self._written_at = None, time.monotonic()
        self._write(batch)

    def _write(self, batch: _Batch) -> None:
        producer, columns, by_table = self.producer, {} if self._status else dict(self._opening), defaultdict(list)
        for rows, changes in batch.parts:
            columns |= changes
            for table, part in rows:
                by_table[table].append(part)
        with self.store.writing(self.run_id) as writer:
            if not self._status:
                writer.declare(producer.name, map(table_of, producer.tables), map(view_of, producer.views))
            if columns:
                (writer.update if self._status or self._is_resumed else writer.create)(columns)
            if not self._status:
                writer.make_last()
            for table, parts in by_table.items():
                writer.insert(table, pa.concat_tables(parts))
        self._status = columns.get("status", self._status)
