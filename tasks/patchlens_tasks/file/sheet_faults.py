"""What makes a sheet's values differ from what its author sees. The workbook's reader reports none of it."""

import re
from pathlib import PurePosixPath
from xml.etree import ElementTree
from zipfile import ZipFile

_MERGE_OR_FORMULA = re.compile(rb"<(\w+:)?(mergeCell|f)[\s>/]")


def faults_by_row(archive: ZipFile, title: str, rows: range) -> dict[int, str]:
    """Merged cells among `rows`, and formulas without a result from their start on. Rows count from 0."""
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    written = archive.read(_member(archive, book, title))
    if not _MERGE_OR_FORMULA.search(written):
        return {}
    # A library that writes formulas leaves 0 or nothing as their result, and asks the next program to calculate.
    asks_to_calculate = any(found.get("fullCalcOnLoad") in ("1", "true") for found in book.iterfind("{*}calcPr"))
    sheet = ElementTree.fromstring(written)
    faults = {}
    number = 0
    for row in sheet.iterfind("{*}sheetData/{*}row"):
        number = int(row.get("r", number + 1))
        for cell in row.iterfind("{*}c/{*}f/.."):
            result = cell.findtext("{*}v")
            is_absent = not result and cell.get("t") not in ("str", "inlineStr")
            if number > rows.start and (is_absent or (asks_to_calculate and result == "0")):
                faults[number - 1] = (
                    f"the formula in {cell.get('r', 'a cell')} has not been calculated. "
                    "Recalculate and save the workbook in a spreadsheet program, or write values."
                )
    for merged in sheet.iterfind("{*}mergeCells/{*}mergeCell"):
        cells = merged.attrib["ref"]
        spanned = [int(digits) - 1 for digits in re.findall("[0-9]+", cells)]
        if spanned and min(spanned) < rows.stop and max(spanned) >= rows.start:
            faults[max(min(spanned), rows.start)] = (
                f"the cells {cells} are merged, so only the first holds a value. Unmerge them, and fill each one."
            )
    return faults


def _member(archive: ZipFile, book: ElementTree.Element, title: str) -> str:
    """The file in the archive that holds a sheet."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.attrib["Target"] for link in links}
    sheets = {sheet.get("name"): sheet for sheet in book.iterfind("{*}sheets/{*}sheet")}
    attributes = {name.rpartition("}")[2]: value for name, value in sheets[title].items()}
    return str(PurePosixPath("/xl", targets[attributes["id"]])).removeprefix("/")
