"""Writes a user's files, and reads them as tasks."""

import datetime
import zipfile
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

from patchlens import Lab

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
PACKAGE = 'xmlns="http://schemas.openxmlformats.org/package/2006/relationships"'
FORMATS = '<xf numFmtId="0"/><xf numFmtId="14"/>'  # General, and a date.


class Formula(NamedTuple):
    text: str
    result: str


def read(text, name="data.csv", encoding="utf-8", **options):
    """The examples of a file, which is written first unless `text` is None."""
    if text is not None:
        Path(name).write_bytes(text.encode(encoding))
    return list(Lab().task(name, options).examples())


def cell(place, value):
    if value is None:
        return ""
    if isinstance(value, Formula):
        return f'<c r="{place}"><f>{value.text}</f><v>{value.result}</v></c>'
    if isinstance(value, bool):
        return f'<c r="{place}" t="b"><v>{int(value)}</v></c>'
    if isinstance(value, datetime.date):
        return f'<c r="{place}" s="1"><v>{(value - datetime.date(1899, 12, 30)).days}</v></c>'
    if isinstance(value, Exception):
        return f'<c r="{place}" t="e"><v>{value}</v></c>'
    if isinstance(value, str):
        text = escape(value).replace("\r", "_x000D_")
        return f'<c r="{place}" t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>'
    return f'<c r="{place}"><v>{value}</v></c>'


def write_workbook(path, merged=None, settings="", **sheets):
    """The smallest workbook that holds the rows, since no library that writes one is a dependency."""
    listed = links = ""
    merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' if merged else ""
    with zipfile.ZipFile(path, "w") as book:
        for i, (name, rows) in enumerate(sheets.items(), 1):
            listed += f'<sheet name="{name}" sheetId="{i}" r:id="r{i}"/>'
            links += f'<Relationship Id="r{i}" Type="{RELATIONS}/worksheet" Target="worksheets/sheet{i}.xml"/>'
            data = ""
            for number, row in enumerate(rows, 1):
                cells = "".join(cell(f"{chr(65 + column)}{number}", value) for column, value in enumerate(row))
                data += f'<row r="{number}">{cells}</row>'
            sheet = f"<sheetData>{data}</sheetData>{merges}"
            book.writestr(f"xl/worksheets/sheet{i}.xml", f"<worksheet {MAIN}>{sheet}</worksheet>")
        contents = f"<sheets>{listed}</sheets>{settings}"
        book.writestr("xl/workbook.xml", f'<workbook {MAIN} xmlns:r="{RELATIONS}">{contents}</workbook>')
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships {PACKAGE}>{links}</Relationships>")
        book.writestr("xl/styles.xml", f"<styleSheet {MAIN}><cellXfs>{FORMATS}</cellXfs></styleSheet>")
        main = f'<Relationship Id="r1" Type="{RELATIONS}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships {PACKAGE}>{main}</Relationships>")
