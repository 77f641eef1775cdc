"""Runs out of a store, to files or into another store."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, Literal

from patchlens_store.connection import Connection, StoreError
from patchlens_store.format import STUDY_RUNS
from patchlens_store.frames import spreadsheet_safe
from patchlens_store.schema import View, declare, quote, read_table
from patchlens_store.store import Store, run_tables

_BATCH_ROWS = 1_000_000
_CHOSEN = "WHERE run_id IN (SELECT unnest(?::VARCHAR[]))"


def export(store: Store, folder: Path, run_ids: Sequence[str], form: Literal["parquet", "csv"]) -> list[Path]:
    """Write one file per table and view that has rows of these runs: all of the files, or none."""
    if form not in ("parquet", "csv"):
        raise StoreError(f"An export's format is parquet or csv, not {form!r}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StoreError(f"{folder} is not an empty folder. Export to a new one, so that nothing is overwritten.")
    written: list[Path] = []
    try:
        with store.reading() as db:
            views = [name for (name,) in db.execute("SELECT name FROM declarations WHERE query NOT NULL").fetchall()]
            for name in [*run_tables(db), STUDY_RUNS.name, *views]:
                query = f"FROM {quote(name)} {_CHOSEN}"
                if (form, name) != ("csv", "tensors") and db.execute(f"{query} LIMIT 1", [run_ids]).fetchall():
                    written.append(folder / f"{Path(name).name}.{form}")
                    _write_file(written[-1], db.sql(query, params=[run_ids]).to_arrow_reader(_BATCH_ROWS))
    except BaseException:
        for path in written:
            with suppress(OSError):
                path.unlink()
        raise
    return written


def _write_file(path: Path, batches: Any) -> None:
    import polars as pl
    import pyarrow.parquet as pq

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            if path.suffix == ".parquet":
                with pq.ParquetWriter(file, batches.schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
            else:
                for i, batch in enumerate(batches):
                    text = spreadsheet_safe(pl.DataFrame(batch)).write_csv(include_header=not i, include_bom=not i)
                    file.write(text.encode())
    except OSError as error:
        raise StoreError(f"Could not write {path}: {error}. Nothing was exported.") from error


def merge(store: Store, other: Store) -> list[str]:
    """Copy the finished runs that `store` lacks, in one transaction. Returns their ids."""
    if store.path == other.path:
        raise StoreError("A store cannot be merged into itself.")
    store.bring_up_to_date()
    with other.reading() as source, store.changing(sealed=True) as db:
        present = dict(db.execute("SELECT run_id, status FROM runs").fetchall())
        done = source.execute("SELECT run_id FROM runs WHERE status = 'done'").fetchall()
        new = [run_id for (run_id,) in done if present.get(run_id) != "done"]
        asked = db.execute(f"SELECT asked_at, run_id FROM runs {_CHOSEN}", [new]).fetchall()
        for name in run_tables(db):  # A copy of this store may have finished a run that is unfinished here.
            db.execute(f"DELETE FROM {quote(name)} {_CHOSEN}", [new])
        labels = [label for (label,) in db.execute("SELECT label FROM runs WHERE label NOT NULL").fetchall()]
        theirs = source.execute("SELECT name, declared_as, method, query FROM declarations ORDER BY rowid").fetchall()
        declared = {name: rest for name, *rest in theirs}
        known = {name for (name,) in db.execute("SELECT name FROM declarations").fetchall()}

        # Rows of earlier row models come first, so that they move aside here as they did there.
        for name in sorted(run_tables(source), key=lambda name: name not in declared or declared[name][0] == name):
            target = name
            if name == "study_history":
                continue
            if name in declared:
                target, method, _ = declared[name]
                if target in known and not source.execute(f"FROM {quote(name)} {_CHOSEN} LIMIT 1", [new]).fetchall():
                    continue
                declare(db, method, [replace(read_table(source, name), name=target)])
            rows = source.sql(f"FROM {quote(name)} {_CHOSEN}", params=[new])
            db.register("incoming", rows.to_arrow_reader(_BATCH_ROWS))
            db.execute(f"INSERT INTO {quote(target)} BY NAME FROM incoming")
        missing = {name: query for name, (_, _, query) in declared.items() if query and name not in known}
        for name in _in_reading_order(source, missing):
            view = read_table(source, name)
            comments = {column.name: column.comment for column in view.columns}
            declare(db, declared[name][1], views=[View(name, view.comment, missing[name], comments)])
        db.execute(f"UPDATE runs SET label = label || '-' || run_id {_CHOSEN} AND label IN ?::VARCHAR[]", [new, labels])
        db.execute(f"UPDATE runs SET asked_at = NULL {_CHOSEN}", [new])  # `last` goes by what was asked of this store.
        for row in asked:
            db.execute("UPDATE runs SET asked_at = ? WHERE run_id = ?", row)
        _merge_links(source, db)
    return new


def _in_reading_order(db: Connection, views: dict[str, str]) -> Iterable[str]:
    """Each view after the views that it reads."""
    reads = {}
    for name, query in views.items():
        (tree,) = db.execute("SELECT json_serialize_sql(?::VARCHAR)", [query]).fetchall()[0]
        reads[name] = set(re.findall(r'"table_name":"(\w+)"', tree.lower())) & views.keys() - {name}
    return TopologicalSorter(reads).static_order()


def _merge_links(source: Connection, db: Connection) -> None:
    """A study that ran there may also have used runs that were here already."""
    db.register("links", source.sql("FROM study_history").to_arrow_table())
    db.execute(
        """INSERT INTO study_history FROM links ANTI JOIN study_history USING (study, step, run_id, invocation)
        WHERE run_id IN (SELECT run_id FROM runs) ORDER BY linked_at"""
    )
