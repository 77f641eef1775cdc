"""CSV and JSON Lines as people save them, read into records of text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from patchlens import PatchlensError
from patchlens_tasks.text import read_text

Record = tuple[str, dict[str, Any]]  # Where it stands, for messages, and its fields.


class Number(str):
    """A JSON number, spelled as the file spells it."""


def column_name(header: object) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def named(where: str, fields: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for header, value in fields:
        if column_name(header) in record:
            raise PatchlensError(f"{where}: the column {column_name(header)!r} appears twice.")
        record[column_name(header)] = value
    return record


def read_records(path: Path) -> Iterator[Record]:
    text = read_text(path)
    return _json_lines(path, text) if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _csv(path, text)


def _json_lines(path: Path, text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        where = f"{path}, line {number}"
        if line.strip():
            try:
                fields = json.loads(line, parse_int=Number, parse_float=Number, object_pairs_hook=tuple)
            except json.JSONDecodeError as error:
                raise PatchlensError(f"{where}: each line must be one JSON object, but: {error.msg}.") from None
            if not isinstance(fields, tuple):
                raise PatchlensError(f"{where}: each line must be one JSON object.")
            yield where, named(where, fields)


def _csv(path: Path, text: str) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()
    skipped, delimiter = _find_header(path, lines)
    # Spaces after a delimiter belong to a prompt, unless the header shows that they are the file's layout.
    reader = csv.reader(
        lines[skipped:], delimiter=delimiter, skipinitialspace=f"{delimiter} " in lines[skipped], strict=True
    )
    where = f"{path}, line {skipped + 1}"
    try:
        header = next(reader)
        named(where, ((name, None) for name in header if name.strip()))
        width = max(i for i, name in enumerate(header) if name.strip()) + 1
        where = f"{path}, line {skipped + reader.line_num + 1}"
        for cells in reader:
            if "".join(cells).strip() and cells != header:
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise PatchlensError(
                        f"{where}: this row has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {width}. "
                        f"Give every cell, and put quotes around those that contain {delimiter!r}."
                    )
                yield where, named(where, (pair for pair in zip(header, cells, strict=False) if pair[0].strip()))
            where = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise PatchlensError(f"{where}: {error}. Check the quotes in this row.") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The header is the first line with a cell `prompt`, and its delimiter is the one that shows that cell."""
    for number, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            if "prompt" in map(
                column_name, next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), ())
            ):
                return number, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    raise PatchlensError(f"{path} has no header with a column `prompt`. It starts with {first[:80]!r}.")
