"""A user's file as text, or as JSON."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchlens import PatchlensError

MAX_BYTES = 1_000_000_000
_VALUE_START = re.compile(r"\S")
_ROW = re.compile(r"\{ *\S")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Number(str):
    """A JSON number, spelled as the file spells it."""


def readable(path: Path) -> Path:
    """The path of a file that can be opened, and is not too large."""
    try:
        with path.expanduser().open("rb") as file:
            size = file.seek(0, 2)
    except OSError as error:
        raise PatchlensError(f"Could not read {path}: {error.strerror or error}.") from None
    check_size(path, size)
    return path.expanduser()


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise PatchlensError(f"{path} holds {size:,} bytes, and the limit is {MAX_BYTES:,}. Save a part of it.")


def read_text(path: Path) -> str:
    """The text, with every kind of line end as a line feed."""
    try:
        return readable(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise PatchlensError(
            f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8 (CSV UTF-8)."
        ) from None


def json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """The values in a file, each with the line where it starts: one for JSON, and many for JSON Lines."""
    text = read_text(path)
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An unclosed row of JSON Lines shows only on the next line, so name the line where it starts.
            place = f", line {line}: each line must be one JSON object, but this" if _ROW.match(text, start) else ""
            raise PatchlensError(f"{path}{place} is not valid JSON: {error}.") from None
        except RecursionError:
            raise PatchlensError(f"{path}, line {line}: this JSON is nested too deeply.") from None
        except PatchlensError as error:
            raise PatchlensError(f"{path}, line {line}: {error}") from None
        yield line, value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise PatchlensError(f"the key {key!r} appears twice in one object, the second time as {value!r:.60}.")
        fields[key] = value
    return fields


def check_characters(value: object) -> None:
    """Refuse half of a UTF-16 pair, which JSON can spell but no tokenizer or store takes."""
    if isinstance(value, str):
        if half := _SURROGATE.search(value):
            around = value[max(0, half.start() - 30) : half.end() + 30]
            raise PatchlensError(f"{around!r} holds half of a character, as when an emoji is cut. Mend or remove it.")
    elif isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            check_characters(part)
