"""Runs and their rows."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from filelock import Timeout

from patchlens_store import format, sources
from patchlens_store.connection import (
    Connection,
    StoreError,
    connect,
    create,
    interruptibly,
    is_writable,
    lock,
    records,
    tell,
)
from patchlens_store.frames import to_frame
from patchlens_store.schema import Declaration, declare, quote, words
from patchlens_store.snapshot import snapshot
from patchlens_store.writer import Writer

if TYPE_CHECKING:
    import polars as pl


class Progress(NamedTuple):
    chunks: set[int]
    tensors: set[str]
    audit_error: float | None


class Store:
    """One DuckDB file: `path`, else $PATCHLENS_STORE, else ./patchlens.duckdb. No connection outlives a call.

    `declarations` gives the methods' present tables and views. It is called only when one that an earlier patchlens
    declared is about to be read. With `read_only`, or without the right to write, the file is never changed.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        create_missing: bool = False,
        read_only: bool = False,
        declarations: Callable[[], Iterable[Declaration]] | None = None,
    ) -> None:
        self.path = Path(path or os.environ.get("PATCHLENS_STORE") or "patchlens.duckdb").expanduser().resolve()
        if not self.path.exists() or not self.path.stat().st_size:
            if not create_missing:
                raise StoreError(f"There is no store at {self.path}. Run something first, or name one with --store.")
            create(self.path, format.script())
        self.read_only = read_only or not is_writable(self.path)
        self._declarations = declarations
        self._file = self.path  # What is read: the store, or an up-to-date copy of a read-only one.
        if not format.check(self.path):
            format.migrate(self._file_to_update())
        with connect(self._file, sealed=False) as db:
            self._outdated = {name for (name,) in db.execute("SELECT name FROM declarations WHERE outdated").fetchall()}
            running = db.execute("SELECT run_id, fingerprint FROM runs WHERE status = 'running'").fetchall()
        if not self.read_only:
            self._mark_dead_runs(running)

    def _file_to_update(self) -> Path:
        if self.read_only and self._file == self.path:
            self._file = snapshot(self.path)
        return self._file

    def reading(self, query: str | None = None, *, sealed: bool = True) -> AbstractContextManager[Connection]:
        """A connection in which whatever the query reads, or without one everything, is as methods declare it."""
        if query is None or (self._outdated and self._outdated & words(query)):
            self.bring_up_to_date()
        return connect(self._file, sealed=sealed)

    def bring_up_to_date(self) -> None:
        """Declare again what is outdated, in a transaction per method, so that one that fails holds up no other."""
        if not (self._outdated and self._declarations):
            return
        declarations = list(self._declarations())
        file, failed = self._file_to_update(), []
        with connect(file, sealed=False) as db:
            outdated = db.execute("SELECT DISTINCT method FROM declarations WHERE outdated").fetchall()
        for declaration in declarations:
            if (declaration.method,) in outdated:
                try:
                    with connect(file, write=True) as db:
                        declare(db, declaration.method, declaration.tables, declaration.views)
                except StoreError as error:
                    tell(f"Warning: {declaration.method} keeps the views of an earlier patchlens. {error}")
                    failed.append(declaration.method)
        if len(failed) < len(outdated):
            with connect(file, write=True, sealed=False) as db:
                db.execute("UPDATE declarations SET outdated = list_contains(?::VARCHAR[], method)", [failed])
        self._outdated = set()

    def changing(self, *, sealed: bool = False) -> AbstractContextManager[Connection]:
        """A connection that is one transaction."""
        self.require_writable()
        return connect(self.path, write=True, sealed=sealed)

    def require_writable(self) -> None:
        if self.read_only:
            raise StoreError(
                f"The store {self.path} is read-only here: it, its folder or its .locks folder may not be written. "
                "Name another store with --store. `patchlens merge` copies this one's runs into it."
            )

    def sql(self, query: str, parameters: Sequence[object] = (), *, printable: bool = False) -> pl.DataFrame:
        """Run a query. It can neither change the store nor touch other files.

        With `printable`, values that JSON and CSV have no form for come as text.
        """
        if not query.strip("; \n\t"):
            raise StoreError("The query is empty.")
        import polars as pl

        def ask(db: Connection) -> pl.DataFrame:
            result: Any = db.sql(query, params=list(parameters) or None)
            return pl.DataFrame() if result is None else to_frame(result, printable=printable)

        with self.reading(query) as db:
            return interruptibly(db, lambda: ask(db))

    def records(self, query: str, parameters: Sequence[object] = (), *, sealed: bool = True) -> list[dict[str, Any]]:
        """The rows of a query. Only one that no user or plugin wrote may be run without being `sealed`."""
        with self.reading(query, sealed=sealed) as db:
            return records(db, query, parameters)

    def rows_of_single_runs(self, query: str) -> tuple[list[dict[str, Any]], list[sources.Run]]:
        """The rows of a query that must not mix runs unless it names them, and the unnamed runs that it read."""
        with self.reading(query) as db:
            return interruptibly(db, lambda: sources.rows_of_single_runs(db, query))

    def schema(self) -> list[dict[str, Any]]:
        """Every column of every table and view, with the comments."""
        with self.reading() as db:
            return records(
                db,
                """SELECT name, kind, t.comment AS about, column_name AS "column", data_type AS type, c.comment
                FROM (SELECT table_name AS name, 'table' AS kind, comment FROM duckdb_tables()
                      UNION ALL SELECT view_name, 'view', comment FROM duckdb_views() WHERE NOT internal) t
                JOIN duckdb_columns() c ON c.table_name = t.name AND NOT c.internal ORDER BY name, column_index""",
            )

    def run(self, name: str) -> dict[str, Any]:
        """The run with this label, or with an id that starts so. `last` is the one last asked for."""
        if name == "last":
            found = self.records("FROM runs ORDER BY asked_at DESC NULLS LAST, started_at DESC LIMIT 1", sealed=False)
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
        with self.reading(name, sealed=False) as db:
            earlier = db.execute("SELECT name FROM declarations WHERE declared_as = $1 AND name <> $1", [name])
            for (table,) in earlier.fetchall():
                if db.execute(f"FROM {quote(table)} WHERE run_id = ? LIMIT 1", [run_id]).fetchall():
                    name = table
        return self.sql(f"FROM {quote(name)} WHERE run_id = ?", [run_id])

    @contextmanager
    def claim(self, key: str) -> Iterator[None]:
        """Be the one process that works on the run with this fingerprint (or id), waiting for any other."""
        self.require_writable()
        held = lock(self.path, key)
        try:
            held.acquire(timeout=1)
        except Timeout:
            tell("Another process is computing this run. Waiting for it.")
            held.acquire()
        except OSError as error:
            raise StoreError(f"Could not write the store {self.path}: {error}") from error
        try:
            yield
        finally:
            held.release()

    def progress(self, run_id: str) -> Progress:
        """What an unfinished run has committed."""
        with connect(self._file, sealed=False) as db:
            chunks, tensors, errors = (
                {value for (value,) in db.execute(f"SELECT {what} WHERE run_id = ?", [run_id]).fetchall()}
                for what in ("chunk FROM chunks", "name FROM tensors", "audit_error FROM runs")
            )
        return Progress(chunks, tensors, errors.pop())

    @contextmanager
    def writing(self, run_id: str) -> Iterator[Writer]:
        """All that is written to the run within the block is committed, or none of it."""
        with self.changing() as db:
            yield Writer(db, run_id)

    def is_last(self, run_id: str) -> bool:
        last = self.run("last")
        return bool(last["run_id"] == run_id and last["asked_at"])

    def label(self, run_id: str, label: str) -> None:
        """A label passes on from a run that this one repeats, so that a script can label its runs after --force."""
        if label == "last":
            raise StoreError("The label 'last' already names the run that was last asked for.")
        with self.changing() as db:
            db.execute(
                "UPDATE runs SET label = NULL "
                "WHERE label = ? AND fingerprint = (SELECT fingerprint FROM runs WHERE run_id = ?)",
                [label, run_id],
            )
            query = "SELECT run_id FROM runs WHERE $1 IN (label, run_id) AND run_id <> $2"
            for (other,) in db.execute(query, [label, run_id]).fetchall():
                raise StoreError(f"The label {label!r} already names {other}. Choose another, or relabel that run.")
            Writer(db, run_id).update({"label": label or None})

    def delete(self, run_id: str) -> None:
        self.require_writable()
        key = self.run(run_id)["fingerprint"] or run_id
        try:
            with lock(self.path, key).acquire(timeout=0.5), self.changing() as db:
                for name in run_tables(db):
                    db.execute(f"DELETE FROM {quote(name)} WHERE run_id = ?", [run_id])
        except Timeout:
            raise StoreError(f"Run {run_id} is being computed. Stop it before you delete it.") from None

    def _mark_dead_runs(self, running: Iterable[tuple[str, str | None]]) -> None:
        """A run that says `running` while no process holds its lock was killed."""
        for run_id, fingerprint in running:
            # On a full disk this cannot be written, and the store must still open.
            with (
                suppress(OSError, StoreError),
                lock(self.path, fingerprint or run_id).acquire(timeout=0),
                self.changing() as db,
            ):
                db.execute("UPDATE runs SET status = 'interrupted' WHERE run_id = ? AND status = 'running'", [run_id])


def run_tables(db: Connection) -> list[str]:
    """Every table that holds rows of runs."""
    declared = db.execute("SELECT name FROM declarations WHERE query IS NULL ORDER BY name").fetchall()
    return [table.name for table in format.RUN_TABLES] + [name for (name,) in declared]
