"""Each kind of file as records."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from patchlens import PatchlensError
from patchlens_tasks.file.delimited import csv_records
from patchlens_tasks.file.frames import polars_rows
from patchlens_tasks.file.json_tables import json_records
from patchlens_tasks.file.record import Record, column_name, record_of
from patchlens_tasks.file.workbook import sheet_records
from patchlens_tasks.text import read_text, readable

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, ".parquet", ".xlsx", ".txt")


def read_records(path: Path, root: str | None, quotes: bool | None, prompt_column: str, count: int) -> list[Record]:
    """Up to `count` rows. The name of the prompts' column tells a header, a sheet or a row from what surrounds it."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return csv_records(path, quotes, prompt_column, count)
    if suffix == ".xlsx":
        return sheet_records(path, root, prompt_column, count)
    if suffix in JSON_SUFFIXES:
        return list(islice(json_records(path, root, prompt_column), count))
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
