"""Runs and their rows."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from filelock import Timeout

from patchlens_store import format
from patchlens_store.connection import Connection, StoreError, connect, create, lock
from patchlens_store.schema import quote
from patchlens_store.writer import Writer

if TYPE_CHECKING:
    import polars as pl


class Progress(NamedTuple):
    chunks: set[int]
    tensors: set[str]
    audit_error: float | None


class Store:
    """One DuckDB file: `path`, else $PATCHLENS_STORE, else ./patchlens.duckdb. No connection outlives a call."""

    def __init__(self, path: str | os.PathLike[str] | None = None, *, create_missing: bool = False) -> None:
        self.path = Path(path or os.environ.get("PATCHLENS_STORE") or "patchlens.duckdb").expanduser().resolve()
        if not self.path.exists() or not self.path.stat().st_size:
            if not create_missing:
                raise StoreError(f"There is no store at {self.path}. Run something first, or name one with --store.")
            create(self.path, format.script())
        format.check_and_migrate(self.path)
        self._mark_dead_runs()

    def sql(self, query: str, parameters: Sequence[object] = ()) -> pl.DataFrame:
        """Run a query. It can neither change the store nor touch other files."""
        if not query.strip("; \n\t"):
            raise StoreError("The query is empty.")
        import polars as pl

        with connect(self.path) as db:
            result: Any = db.sql(query, params=list(parameters) or None)
            frame: pl.DataFrame = pl.DataFrame() if result is None else result.pl()
        # Sums of integers and literals such as 1.5 arrive as decimals, which few libraries take.
        decimals = {name: kind for name, kind in frame.schema.items() if isinstance(kind, pl.Decimal)}
        return frame.cast({name: pl.Float64 if kind.scale else pl.Int64 for name, kind in decimals.items()})

    def records(self, query: str, parameters: Sequence[object] = (), *, sealed: bool = True) -> list[dict[str, Any]]:
        """The rows of a query. Only one that no user or plugin wrote may be run without being `sealed`."""
        with connect(self.path, sealed=sealed) as db:
            cursor = db.execute(query, parameters)
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def schema(self) -> list[dict[str, Any]]:
        """Every column of every table and view, with the comments."""
        return self.records(
            """SELECT name, kind, t.comment AS about, column_name AS "column", data_type AS type, c.comment
            FROM (SELECT table_name AS name, 'table' AS kind, comment FROM duckdb_tables()
                  UNION ALL SELECT view_name, 'view', comment FROM duckdb_views() WHERE NOT internal) t
            JOIN duckdb_columns() c ON c.table_name = t.name AND NOT c.internal ORDER BY name, column_index"""
        )

    def run(self, name: str) -> dict[str, Any]:
        """The run with this label, or with an id that starts so. `last` is the newest."""
        if name == "last":
            found = self.records("FROM runs ORDER BY started_at DESC LIMIT 1", sealed=False)
        else:
            query = "FROM runs WHERE label = $1 OR ($1 <> '' AND starts_with(run_id, $1))"
            found = self.records(query, [name], sealed=False)
            found = [run for run in found if name in (run["label"], run["run_id"])] or found
        if not found:
            raise StoreError(f"There is no run {name!r} in {self.path}. `patchlens runs` lists them.")
        if len(found) > 1:
            raise StoreError(f"{name!r} matches several runs: {', '.join(run['run_id'] for run in found)}.")
        return found[0] | {key: json.loads(found[0][key] or "{}") for key in format.JSON_COLUMNS}

    def attempts(self, fingerprint: str) -> list[dict[str, Any]]:
        """The id and status of each run with this fingerprint, newest first."""
        query = "SELECT run_id, status FROM runs WHERE fingerprint = ? ORDER BY started_at DESC"
        return self.records(query, [fingerprint], sealed=False)

    def rows(self, run_id: str, name: str) -> pl.DataFrame:
        """One run's rows of a table or view, also if they were stored under an earlier row model."""
        with connect(self.path, sealed=False) as db:
            earlier = db.execute("SELECT name FROM declarations WHERE declared_as = $1 AND name <> $1", [name])
            for (table,) in earlier.fetchall():
                if db.execute(f"FROM {quote(table)} WHERE run_id = ? LIMIT 1", [run_id]).fetchall():
                    name = table
        return self.sql(f"FROM {quote(name)} WHERE run_id = ?", [run_id])

    @contextmanager
    def claim(self, key: str) -> Iterator[None]:
        """Be the one process that works on the run with this fingerprint (or id), waiting for any other."""
        held = lock(self.path, key)
        try:
            held.acquire(timeout=1)
        except Timeout:
            print("Another process is computing this run. Waiting for it.", file=sys.stderr, flush=True)
            held.acquire()
        try:
            yield
        finally:
            held.release()

    def progress(self, run_id: str) -> Progress:
        """What an unfinished run has committed."""
        with connect(self.path, sealed=False) as db:
            chunks, tensors, errors = (
                {value for (value,) in db.execute(f"SELECT {what} WHERE run_id = ?", [run_id]).fetchall()}
                for what in ("chunk FROM chunks", "name FROM tensors", "audit_error FROM runs")
            )
        return Progress(chunks, tensors, errors.pop())

    @contextmanager
    def writing(self, run_id: str) -> Iterator[Writer]:
        """All that is written to the run within the block is committed, or none of it."""
        with connect(self.path, write=True, sealed=False) as db:
            yield Writer(db, run_id)

    def link(self, study: str, step: str, run_id: str) -> None:
        with connect(self.path, write=True, sealed=False) as db:
            db.execute("INSERT INTO study_runs (VALUES (?, ?, ?) EXCEPT FROM study_runs)", [study, step, run_id])

    def label(self, run_id: str, label: str) -> None:
        with connect(self.path, write=True, sealed=False) as db:
            others = db.execute("SELECT run_id FROM runs WHERE label = ? AND run_id <> ?", [label, run_id]).fetchall()
            if others or label == "last":
                raise StoreError(f"The label {label!r} already names {others[0][0] if others else 'the newest run'}.")
            Writer(db, run_id).update({"label": label or None})

    def delete(self, run_id: str) -> None:
        try:
            with lock(self.path, self.run(run_id)["fingerprint"] or run_id).acquire(timeout=0.5):  # noqa: SIM117
                with connect(self.path, write=True, sealed=False) as db:
                    for name in run_tables(db):
                        db.execute(f"DELETE FROM {quote(name)} WHERE run_id = ?", [run_id])
        except Timeout:
            raise StoreError(f"Run {run_id} is being computed. Stop it before you delete it.") from None

    def _mark_dead_runs(self) -> None:
        """A run that says `running` while no process holds its lock was killed."""
        if not os.access(self.path.parent, os.W_OK) or not os.access(self.path, os.W_OK):
            return
        query = "SELECT run_id, coalesce(fingerprint, run_id) AS key FROM runs WHERE status = 'running'"
        for run in self.records(query, sealed=False):
            with suppress(Timeout), lock(self.path, run["key"]).acquire(timeout=0):  # noqa: SIM117
                with connect(self.path, write=True, sealed=False) as db:
                    db.execute(
                        "UPDATE runs SET status = 'interrupted' WHERE run_id = ? AND status = 'running'",
                        [run["run_id"]],
                    )


def run_tables(db: Connection) -> list[str]:
    """Every table that holds rows of runs."""
    declared = db.execute("SELECT name FROM declarations WHERE query IS NULL ORDER BY name").fetchall()
    return [table.name for table in format.RUN_TABLES] + [name for (name,) in declared]
