"""CSV and TSV files."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from patchlens import PatchlensError
from patchlens_tasks.file.grids import HEADER_WITHIN, Line, check_title, find_header, grid_records
from patchlens_tasks.file.record import Cell, Quoted, Record
from patchlens_tasks.text import MAX_BYTES, read_text


def csv_records(path: Path, prompt_column: str, count: int) -> list[Record]:
    lines = io.StringIO(read_text(path)).readlines()
    # The delimiter is the one that shows the header best. The suffix settles a tie, as with a single column.
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    tops = {delimiter: [_split(line, delimiter) for line in lines[:HEADER_WITHIN]] for delimiter in delimiters}
    headers = {delimiter: find_header(top, prompt_column) for delimiter, top in tops.items()}
    delimiter = max(delimiters, key=lambda delimiter: headers[delimiter].merit)
    start = headers[delimiter].line
    check_title(str(path), tops[delimiter], start)
    return grid_records(_csv_lines(path, lines, start, delimiter), count, f", and put quotes around any {delimiter!r}")


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _csv_lines(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[Line]:
    csv.field_size_limit(MAX_BYTES)  # Its default would refuse a long prompt.
    # Spaces after a delimiter belong to the cell, unless the header shows that they are the file's layout.
    is_spaced = any(f"{delimiter} " in header.rstrip() for header in lines[start : start + 1])
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    first = start
    try:
        for cells in reader:
            end = start + reader.line_num
            written = "".join(lines[first:end])
            yield Line(f"{path}, line {first + 1}", [_cell(text, written) for text in cells])
            first = end
    except csv.Error as error:
        raise PatchlensError(f"{path}, line {first + 1}: {error}. Check the quotes in this row.") from None


def _cell(text: str, written: str) -> Cell:
    """The csv module does not say which cells had quotes, so look for this one in its row as written."""
    return Quoted(text) if '"' + text.replace('"', '""') + '"' in written else Cell(text)
