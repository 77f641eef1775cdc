"""Each kind of file as records."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from patchlens import PatchlensError
from patchlens_tasks.file.delimited import csv_records
from patchlens_tasks.file.frames import polars_rows
from patchlens_tasks.file.record import Record, column_name, record_of
from patchlens_tasks.file.workbook import sheet_records
from patchlens_tasks.text import json_values, read_text, readable

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, ".parquet", ".xlsx", ".txt")


def read_records(path: Path, root: str | None, prompt_column: str, count: int) -> list[Record]:
    """Up to `count` rows. The name of the prompts' column tells a header, a sheet or a row from what surrounds it."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return csv_records(path, prompt_column, count)
    if suffix == ".xlsx":
        return sheet_records(path, root, prompt_column, count)
    if suffix in JSON_SUFFIXES:
        return list(islice(_json_records(path, root, prompt_column), count))
    if suffix == ".parquet":
        return _parquet_records(path, count)
    if suffix == ".txt":
        return list(islice(_text_records(path), count))
    raise PatchlensError(f"{path} cannot be a task: a file of prompts ends in one of {', '.join(SUFFIXES)}.")


def _text_records(path: Path) -> Iterator[Record]:
    text = read_text(path)
    first = text.lstrip().partition("\n")[0]
    is_header = "prompt" in (column_name(cell.strip(' "')) for cell in re.split(r"[,;\t|]", first))
    if is_header or re.match(r'\[?\{.*"prompt":', first):
        raise PatchlensError(
            f"{path} starts with {first[:80]!r}, but every line of a .txt file is a prompt. "
            "If it has columns, give it the ending .csv, .tsv or .jsonl."
        )
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Record(f"{path}, line {number}", {"prompt": line})


def _parquet_records(path: Path, count: int) -> list[Record]:
    import polars as pl

    try:
        frame = pl.read_parquet(readable(path), n_rows=count, glob=False)
    except (pl.exceptions.PolarsError, OSError) as error:
        raise PatchlensError(f"Could not read {path} as Parquet: {error}") from None
    return [record_of(f"{path}, row {number}", row) for number, row in enumerate(polars_rows(frame))]


def _json_records(path: Path, root: str | None, prompt_column: str) -> Iterator[Record]:
    """The rows of JSON Lines or of one JSON value. The content tells which it is, since either is named .json."""
    values = json_values(path)
    first_two = list(islice(values, 2))
    listed = _listed_rows(path, first_two[0][1], root, prompt_column) if len(first_two) == 1 else None
    if listed is not None:
        rows = ((f"{path}, row {number}", row) for number, row in enumerate(listed))
    elif root is not None:
        raise PatchlensError(f"{path} has a row on each line, and none under a key. Leave out root.")
    else:
        rows = ((f"{path}, line {line}", row) for line, row in chain(first_two, values))
    for where, row in rows:
        if type(row) is str and listed is not None:
            row = {"prompt": row}
        if not isinstance(row, dict):
            raise PatchlensError(f"{where}: each row must be one JSON object, but this is {row!r:.60}.")
        yield record_of(where, row)


def _listed_rows(path: Path, document: Any, root: str | None, prompt_column: str) -> list[Any] | None:
    """The list of rows in a file's one value, or None if that value is itself a row."""
    if isinstance(document, list) and root is None:
        return document
    lists = dict(_lists_within(document))
    if root is not None:
        if root not in lists:
            others = f"It has: {', '.join(lists)}." if lists else "Leave out root."
            raise PatchlensError(f"{path} has no list under the key {root!r}. {others}")
        return lists[root]
    of_objects = [key for key, rows in lists.items() if rows and isinstance(rows[0], dict)]
    keys = set(map(column_name, document)) if isinstance(document, dict) else set()
    if not of_objects or keys & {prompt_column.partition(".")[0], "messages"}:
        return None
    if len(of_objects) > 1:
        raise PatchlensError(
            f"{path} has rows under several keys: {', '.join(of_objects)}. Choose one, as in -T root={of_objects[0]}"
        )
    return lists[of_objects[0]]


def _lists_within(value: Any, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, inner in value.items() if isinstance(value, dict) else ():
        if isinstance(inner, list):
            yield prefix + key, inner
        yield from _lists_within(inner, f"{prefix}{key}.")
