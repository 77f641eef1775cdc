"""Runs out of a store, to files or into another store."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from patchlens_store.connection import StoreError, connect
from patchlens_store.schema import View, declare, quote, read_table
from patchlens_store.store import Store, run_tables

if TYPE_CHECKING:
    import polars as pl

_BATCH_ROWS = 1_000_000


def spreadsheet_safe(frame: pl.DataFrame) -> pl.DataFrame:
    """Make a frame fit for CSV: lists become JSON, and text that a spreadsheet would run gets a leading apostrophe."""
    import polars as pl

    def guard(text: pl.Series) -> pl.Series:
        number = text.str.contains(r"^-\d+(\.\d+)?$")
        return text.zip_with(number, text.str.replace(r"^(\s*[=+\-@]|[\t\r])", "'$1"))

    columns = []
    for column, name in zip(frame, guard(pl.Series(frame.columns)), strict=True):
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration):
            texts = [v if v is None else json.dumps(v, ensure_ascii=False, default=str) for v in column.to_list()]
            column = pl.Series(texts, dtype=pl.String)
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            column = guard(column.cast(pl.String))
        columns.append(column.alias(name))
    return pl.DataFrame(columns)


def export(store: Store, folder: Path, run_ids: Sequence[str], form: Literal["parquet", "csv"]) -> list[Path]:
    """Write one file per table and view that has rows of these runs."""
    import polars as pl
    import pyarrow.parquet as pq

    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StoreError(f"{folder} is not an empty folder. Export to a new one, so that nothing is overwritten.")
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    with connect(store.path) as db:
        views = [name for (name,) in db.execute("SELECT name FROM declarations WHERE query NOT NULL").fetchall()]
        for name in [*run_tables(db), *views]:
            query = f"FROM {quote(name)} WHERE run_id IN (SELECT unnest(?::VARCHAR[]))"
            if (form, name) == ("csv", "tensors") or not db.execute(f"{query} LIMIT 1", [run_ids]).fetchall():
                continue
            batches = db.sql(query, params=[run_ids]).to_arrow_reader(_BATCH_ROWS)
            written.append(folder / f"{Path(name).name}.{form}")
            if form == "parquet":
                with pq.ParquetWriter(written[-1], batches.schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
                continue
            with written[-1].open("wb") as file:
                for i, batch in enumerate(batches):
                    spreadsheet_safe(pl.DataFrame(batch)).write_csv(file, include_header=not i, include_bom=not i)
    return written


def merge(store: Store, other: Store) -> list[str]:
    """Copy the finished runs that `store` lacks, in one transaction. Returns their ids."""
    if store.path == other.path:
        raise StoreError("A store cannot be merged into itself.")
    with connect(other.path) as source, connect(store.path, write=True) as db:
        present = dict(db.execute("SELECT run_id, status FROM runs").fetchall())
        done = source.execute("SELECT run_id FROM runs WHERE status = 'done'").fetchall()
        new = [run_id for (run_id,) in done if present.get(run_id) != "done"]
        chosen = "WHERE run_id IN (SELECT unnest(?::VARCHAR[]))"
        for name in run_tables(db):  # A copy of this store may have finished a run that is unfinished here.
            db.execute(f"DELETE FROM {quote(name)} {chosen}", [new])
        labels = [label for (label,) in db.execute("SELECT label FROM runs WHERE label NOT NULL").fetchall()]
        declared = {name: rest for name, *rest in source.execute("FROM declarations").fetchall()}
        known = {name for (name,) in db.execute("SELECT name FROM declarations").fetchall()}

        # Rows of earlier row models come first, so that they move aside here as they did there.
        for name in sorted(run_tables(source), key=lambda name: name not in declared or declared[name][0] == name):
            target = name
            if name in declared:
                target, method, _ = declared[name]
                if target in known and not source.execute(f"FROM {quote(name)} {chosen} LIMIT 1", [new]).fetchall():
                    continue
                declare(db, method, [replace(read_table(source, name), name=target)])
            rows = source.sql(f"FROM {quote(name)} {chosen}", params=[new])
            db.register("incoming", rows.to_arrow_reader(_BATCH_ROWS))
            db.execute(f"INSERT INTO {quote(target)} BY NAME FROM incoming")
        for name, (_, method, query) in declared.items():
            if query and name not in known:
                view = read_table(source, name)
                declare(db, method, views=[View(name, view.comment, query, {c.name: c.comment for c in view.columns})])
        db.execute(f"UPDATE runs SET label = label || '-' || run_id {chosen} AND label IN ?::VARCHAR[]", [new, labels])
    return new
