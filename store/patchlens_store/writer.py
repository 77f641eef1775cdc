"""Writes to one run, within one transaction."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from patchlens_store.connection import Connection
from patchlens_store.format import JSON_COLUMNS
from patchlens_store.schema import Table, View, declare, quote

if TYPE_CHECKING:
    import pyarrow as pa


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


class Writer:
    def __init__(self, db: Connection, run_id: str) -> None:
        self.db, self.run_id = db, run_id

    def declare(self, method: str, tables: Iterable[Table], views: Iterable[View]) -> None:
        declare(self.db, method, tables, views)

    def create(self, columns: Mapping[str, Any]) -> None:
        """Add the run's row."""
        names, marks = ", ".join(map(quote, columns)), ", ?" * len(columns)
        self.db.execute(f"INSERT INTO runs (run_id, {names}) VALUES (?{marks})", [self.run_id, *_plain(columns)])

    def update(self, columns: Mapping[str, Any]) -> None:
        """Change the run's row."""
        assignments = ", ".join(f"{quote(name)} = ?" for name in columns)
        self.db.execute(f"UPDATE runs SET {assignments} WHERE run_id = ?", [*_plain(columns), self.run_id])

    def make_last(self) -> None:
        """Have `last` mean this run."""
        self.update({"asked_at": self._after_all("runs", "asked_at")})

    def link(self, study: str, invocation: str, step: str) -> None:
        link = [study, step, self.run_id, invocation]
        self.db.execute("DELETE FROM study_history WHERE (study, step, run_id, invocation) = (?, ?, ?, ?)", link)
        moment = self._after_all("study_history", "linked_at")
        self.db.execute("INSERT INTO study_history VALUES (?, ?, ?, ?, ?)", [*link, moment])

    def _after_all(self, table: str, column: str) -> datetime:
        """The present, unless the store was written by a machine whose clock is ahead."""
        (latest,) = self.db.execute(f"SELECT max({column}) FROM {table}").fetchall()[0]
        return max(now(), latest + timedelta(microseconds=1)) if latest else now()

    def insert(self, table: str, rows: pa.Table) -> None:
        self.db.register("incoming", rows)
        self.db.execute(f"INSERT INTO {quote(table)} BY NAME SELECT ? AS run_id, * FROM incoming", [self.run_id])


def _plain(columns: Mapping[str, Any]) -> list[Any]:
    return [json.dumps(value) if name in JSON_COLUMNS else value for name, value in columns.items()]
