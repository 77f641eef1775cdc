"""CSV and TSV files."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from patchlens import PatchlensError
from patchlens_tasks.file.grids import HEADER_WITHIN, Line, check_title, find_header, grid_records
from patchlens_tasks.file.record import Cell, Quoted, Record
from patchlens_tasks.text import MAX_BYTES, read_text

_IF_TEXT = "(if the file's quotes are text, add -T quotes=false)"


def csv_records(path: Path, quotes: bool | None, prompt_column: str, count: int) -> list[Record]:
    lines = io.StringIO(read_text(path)).readlines()
    # The delimiter is the one that shows the header best. The suffix settles a tie, as with a single column.
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    tops = {delimiter: [_split(line, delimiter) for line in lines[:HEADER_WITHIN]] for delimiter in delimiters}
    headers = {delimiter: find_header(top, prompt_column) for delimiter, top in tops.items()}
    delimiter = max(delimiters, key=lambda delimiter: headers[delimiter].merit)
    start = headers[delimiter].line
    check_title(str(path), tops[delimiter], start)
    advice = "" if quotes is False else f", and put quotes around any {delimiter!r} {_IF_TEXT}"
    return grid_records(_csv_lines(path, lines, start, delimiter, quotes), prompt_column, count, advice)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _csv_lines(path: Path, lines: list[str], start: int, delimiter: str, quotes: bool | None) -> Iterator[Line]:
    csv.field_size_limit(MAX_BYTES)  # Its default would refuse a long prompt.
    # Spaces after a delimiter belong to the cell, unless the header shows that they are the file's layout.
    is_spaced = any(f"{delimiter} " in header.rstrip() for header in lines[start : start + 1])
    reader = csv.reader(
        lines[start:],
        delimiter=delimiter,
        skipinitialspace=is_spaced,
        strict=True,
        quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
    )
    # Some programs quote a TSV's cells, and others write quotes as text. A quoted header settles it.
    header = "".join(lines[start : start + 1])
    is_in_doubt = quotes is None and delimiter == "\t" and '"' not in header
    first = start
    try:
        for cells in reader:
            end = start + reader.line_num
            where, written = f"{path}, line {first + 1}", "".join(lines[first:end])
            if is_in_doubt and '"' in written and _reads_both_ways(lines[first:end], header):
                raise PatchlensError(
                    f"{where}: the quotes in {written[:60]!r} may be text, or may enclose a cell. "
                    "If they are text, add -T quotes=false, and if not, -T quotes=true"
                )
            yield Line(where, [Cell(text) if quotes is False else _cell(text, written) for text in cells])
            first = end
    except csv.Error as error:
        raise PatchlensError(f"{path}, line {first + 1}: {error}. Check the quotes in this row {_IF_TEXT}.") from None


def _reads_both_ways(lines: list[str], header: str) -> bool:
    """Whether the lines that quotes make one row of a TSV would be as good, and different, with quotes as text."""
    first, last = (line.removesuffix("\n").split("\t") for line in (lines[0], lines[-1]))
    width = header.rstrip().count("\t") + 1
    if any(len(cells) < width or "".join(cells[width:]).strip() for cells in (first, last)):
        return False
    if len(lines) > 1:
        return True
    # Quotes have a purpose around nothing, around spaces at an end, and around doubled quotes.
    return any(cell.startswith('"') and not re.fullmatch(r'"(| .*|.* |.*"".*)"', cell) for cell in first)


def _cell(text: str, written: str) -> Cell:
    """The csv module does not say which cells had quotes, so look for this one in its row as written."""
    return Quoted(text) if '"' + text.replace('"', '""') + '"' in written else Cell(text)
