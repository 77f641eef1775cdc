"""Excel workbooks."""

import re
import shlex
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

from patchlens import PatchlensError
from patchlens_tasks.file.grids import HEADER_WITHIN, Line, check_title, find_header, grid_records
from patchlens_tasks.file.record import Cell, Converted, Record
from patchlens_tasks.file.sheet_faults import faults_by_row
from patchlens_tasks.text import check_size, readable

_MAX_CELLS = 20_000_000
_DATE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?")


class Sheet(NamedTuple):
    rows: list[list[Cell]]
    broken_rows: list[int]  # Those with an error such as #N/A, counted from 0.


def sheet_records(path: Path, name: str | None, prompt_column: str, count: int) -> list[Record]:
    """The rows of the named sheet, or of the one sheet that has prompts."""
    sheets = _read_sheets(path, name)
    headers = {title: find_header(sheet.rows[:HEADER_WITHIN], prompt_column) for title, sheet in sheets.items()}
    with_prompts = [title for title, header in headers.items() if header.has_prompts]
    if len(with_prompts) > 1:
        raise PatchlensError(
            f"{path} has prompts in several sheets: {', '.join(with_prompts)}. "
            f"Choose one, as in -T root={shlex.quote(with_prompts[0])}"
        )
    title = max(headers, key=lambda title: headers[title].merit)
    place, sheet, start = f"{path}, sheet {title!r}", sheets[title], headers[title].line
    check_title(place, sheet.rows, start)
    faults = _hidden_faults(path, title, range(start, len(sheet.rows)))
    faults |= dict.fromkeys(sheet.broken_rows, "a cell holds an error, such as #N/A. Mend or clear it.")
    return grid_records(_lines(place, sheet, start, faults), prompt_column, count)


def _lines(place: str, sheet: Sheet, start: int, faults: dict[int, str]) -> Iterator[Line]:
    """The rows from the header on. A fault counts only once its row is read, and may lie below the last value."""
    for row in range(start, max(len(sheet.rows), max(faults, default=-1) + 1)):
        where = f"{place}, row {row + 1}"
        if row in faults:
            raise PatchlensError(f"{where}: {faults[row]}")
        if row < len(sheet.rows):
            yield Line(where, sheet.rows[row])


def _hidden_faults(path: Path, title: str, rows: range) -> dict[int, str]:
    try:
        with zipfile.ZipFile(readable(path)) as archive:
            return faults_by_row(archive, title, rows)
    except (KeyError, ValueError, ParseError) as error:
        raise PatchlensError(f"Could not read {path} as an Excel workbook: {error}") from None


def _read_sheets(path: Path, name: str | None) -> dict[str, Sheet]:
    import fastexcel

    try:
        with zipfile.ZipFile(readable(path)) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        book = fastexcel.read_excel(readable(path))
        if name is not None and name not in book.sheet_names:
            raise PatchlensError(f"{path} has no sheet {name!r}. It has: {', '.join(book.sheet_names)}.")
        return {title: _read_sheet(path, book, title) for title in book.sheet_names if name in (None, title)}
    except (zipfile.BadZipFile, fastexcel.FastExcelError) as error:
        raise PatchlensError(f"Could not read {path} as an Excel workbook: {error}") from None


def _read_sheet(path: Path, book: Any, title: str) -> Sheet:
    # As text, a number is rounded to nine decimals and a truth value looks like a word. As a number, neither is.
    as_text, as_numbers = (
        book.load_sheet(title, header_row=None, skip_rows=0, dtypes=kind) for kind in ("string", "float")
    )
    if as_text.width * as_text.height > _MAX_CELLS:
        raise PatchlensError(f"{path}: the sheet {title!r} spans more than the limit of {_MAX_CELLS:,} cells.")
    pairs = zip(as_text.to_polars().iter_rows(), as_numbers.to_polars().iter_rows(), strict=True)
    rows = [list(map(_cell, texts, numbers)) for texts, numbers in pairs]
    _, errors = as_text.to_arrow_with_errors()
    return Sheet(rows, sorted(error.position[0] for error in errors.errors) if errors else [])


def _cell(text: str | None, number: float | None) -> Cell:
    if text is None:
        return Cell()
    if number is None:
        return Converted(text.removesuffix(" 00:00:00")) if _DATE.fullmatch(text) else Cell(text.replace("\r\n", "\n"))
    if text in ("true", "false"):
        return Converted(text.upper())
    is_rounded = re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) and float(text) != number
    return Cell(f"{number:.15g}" if is_rounded else text)  # Spreadsheets show 15 digits.
