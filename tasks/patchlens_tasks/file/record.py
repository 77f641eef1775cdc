"""One row of a file, whatever its format."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from patchlens import PatchlensError

INDEX = "row_index"  # The name of a first column that has none.


class Cell(str):
    """The text of a CSV's or spreadsheet's cell, where a number, a list and padding all look like text."""


class Quoted(Cell):
    """A cell that the CSV has in quotes."""


class Converted(Cell):
    """A cell that a spreadsheet holds as a date or a truth value, so that what was typed into it is lost."""


@dataclass(frozen=True)
class Record:
    where: str  # The file and the line, for messages.
    fields: dict[str, Any]  # By `column_name`.

    def get(self, column: str) -> Any:
        """A field, or with dots a field of an object within one. None if there is none."""
        if column in self.fields:
            return self.fields[column]
        return dict(_within(self.fields)).get(column)

    def columns(self) -> tuple[str, ...]:
        return tuple(name for name, _ in _within(self.fields))


def _within(fields: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        name = prefix + column_name(key) if prefix else key
        yield name, value
        if isinstance(value, dict):
            yield from _within(value, f"{name}.")


def column_name(header: object) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def column_names(where: str, headers: Iterable[object]) -> list[str]:
    names = [column_name(header) for header in headers]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise PatchlensError(f"{where}: the column {name!r} appears twice.")
        seen.add(name)
    return names


def indexed(labels: Sequence[Any], rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows with a frame's index as a column. One that counts from 0 is the default id already."""
    if all(str(label) == str(number) for number, label in enumerate(labels)):
        return list(rows)
    return [{INDEX: label, **row} for label, row in zip(labels, rows, strict=True)]


def record_of(where: str, row: dict[str, Any]) -> Record:
    """The record of a JSON object or a dict. An empty key is a saved frame's index, as it is in a CSV."""
    names = [name or INDEX for name in column_names(where, row)]
    return Record(where, dict(zip(names, row.values(), strict=True)))
