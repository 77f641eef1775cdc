"""What CSV files and spreadsheets share: a grid of text, with a header somewhere near the top."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from patchlens import PatchlensError
from patchlens_tasks.file.columns import KNOWN, LIKE_PROMPT
from patchlens_tasks.file.record import INDEX, Cell, Quoted, Record, column_name, column_names

HEADER_WITHIN = 50  # Lines from the top.


class Line(NamedTuple):
    where: str
    cells: list[Cell]


class Header(NamedTuple):
    line: int
    has_prompts: bool
    merit: tuple[int, int]  # How surely it is the header, and then how many columns it names.


def find_header(rows: Sequence[Sequence[str]], prompt_column: str) -> Header:
    """The first row that names the prompts' column. Failing that, the likeliest one, so that a message can list it."""
    names = [{column_name(cell) for cell in row} - {""} for row in rows]
    for certainty, wanted in ((2, {prompt_column}), (1, LIKE_PROMPT)):
        for line, found in enumerate(names):
            if found & wanted:
                return Header(line, certainty == 2, (certainty, len(found)))
    for fewest in (2, 1):  # A row of one cell is more likely a title.
        for line, found in enumerate(names):
            if len(found) >= fewest:
                return Header(line, False, (0, len(found)))
    return Header(0, False, (0, 0))


def check_title(place: str, rows: Sequence[Sequence[str]], header_line: int) -> None:
    """A title or a few notes may stand above the header. Rows as full as the header are data, which would be lost."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows[: header_line + 1]]
    for row, count in zip(rows, filled[:-1], strict=False):
        is_other_header = count > 1 and not LIKE_PROMPT.isdisjoint(map(column_name, row))
        if count == filled[-1] and (count > 2 or is_other_header):
            raise PatchlensError(
                f"{place}: row {header_line + 1} looks like the header, but above it stands {list(row)!r:.120}. "
                "Put the header first, and name its column of prompts with -T columns=prompt:NAME"
            )


def grid_records(lines: Iterator[Line], prompt_column: str, count: int, advice: str = "") -> list[Record]:
    """Records from a header and the lines below it."""
    header = next(lines, Line("", []))
    names = column_names(header.where, header.cells)
    if not any(names):
        return []
    width = max(i for i, name in enumerate(names) if name) + 1
    rows = list(islice(_data_lines(lines, header, prompt_column), count))
    for where, cells in rows:
        if len(cells) < width or "".join(cells[len(names) :]).strip():
            raise PatchlensError(
                f"{where}: this row has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {width}. "
                f"Give every cell{advice}."
            )
    if rows:
        _check_is_no_total(rows[-1])
    columns: dict[str, list[Cell]] = {}
    for i, name in enumerate(names):
        cells = [row.cells[i] if i < len(row.cells) else Cell() for row in rows]
        if name:
            columns[name] = _without_alignment(header.cells[i], cells)
        elif i > 0:
            _check_empty(i, zip(rows, cells, strict=True))
        elif any(cell.strip() not in ("", str(number)) for number, cell in enumerate(cells)):
            columns[INDEX] = cells  # A frame's index. One that counts from 0 is the default id already.
    return [
        Record(row.where, {name: cells[number] for name, cells in columns.items()}) for number, row in enumerate(rows)
    ]


def _data_lines(lines: Iterable[Line], header: Line, prompt_column: str) -> Iterator[Line]:
    """The lines that are neither blank nor the header again, as in files that were joined."""
    other_names = {*_places(header).values(), *KNOWN} - {prompt_column}
    for line in lines:
        if not "".join(line.cells).strip() or line.cells == header.cells:
            continue
        found = [column_name(cell) for cell in line.cells if len(cell) < 100]
        if prompt_column not in found or other_names.isdisjoint(found):
            yield line
        elif _places(line) != _places(header):
            raise PatchlensError(
                f"{line.where} looks like the header of another table: {', '.join(found)}. Give all rows the columns "
                "of the first header, in its order. If this is an example, use JSON."
            )


def _places(header: Line) -> dict[int, str]:
    return {i: column_name(cell) for i, cell in enumerate(header.cells) if cell.strip()}


def _check_is_no_total(last: Line) -> None:
    """A spreadsheet's row of sums would pass for one more prompt."""
    label, *others = (cell.strip() for cell in last.cells if cell.strip())
    are_sums = others and all(re.fullmatch(r"[-+\d.,e]+", cell) for cell in others)
    if are_sums and re.fullmatch(r"(grand )?totals?:?|sum:?", label, re.IGNORECASE):
        raise PatchlensError(f"{last.where} looks like a row of totals. Delete it, or move it up if it is an example.")


def _check_empty(column: int, cells: Iterable[tuple[Line, Cell]]) -> None:
    for line, cell in cells:
        if cell.strip():
            raise PatchlensError(
                f"{line.where}: column {column + 1} holds {cell[:60]!r}, but has no name. Name it, or delete it."
            )


def _without_alignment(header: Cell, cells: list[Cell]) -> list[Cell]:
    """A column without its closing spaces, if it is padded as its header is: to one width, or in every row."""
    bare = [cell for cell in cells if cell and not isinstance(cell, Quoted)]
    is_aligned = all(len(cell) == len(header) for cell in bare) or all(cell.endswith(" ") for cell in bare)
    if not header.endswith(" ") or not is_aligned:
        return cells
    return [cell if isinstance(cell, Quoted) else type(cell)(cell.rstrip(" ")) for cell in cells]
