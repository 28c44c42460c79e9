"""A workbook's sheets as text, with numbers as the sheet shows them.

Calamine reads the values of every format, but not how they are shown.
"""

import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineWorkbook

from runkit.errors import UserError
from runkit.storage.files import within_limit
from runkit.storage.outputs import head_of
from skipnet.tables.number_formats import as_displayed, formatted, in_full, is_digit_mask

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_BUILT_IN_FORMATS = {"2": "0.00", "3": "#,##0", "4": "#,##0.00"}

type Cells = Iterator[tuple[int, int, str]]
"""A row and a column, from 0, and the number format or displayed text of that cell."""


class Sheet(NamedTuple):
    path: Path
    name: str
    corner: tuple[int, int]
    """The row and column of the first value."""
    values: Sequence[Sequence[object]]

    def unformatted(self, count: int | None = None) -> list[list[str]]:
        """The first rows, or all of them."""
        rows = self.values[:count]
        return [[in_full(x) if isinstance(x, float) else str(x) for x in row] for row in rows]

    def as_shown(self) -> list[list[str]]:
        """All the rows, with numbers as the sheet displays them."""
        rows, (top, left) = self.unformatted(), self.corner
        try:
            read, shown = _readers(self.path)
            for row, column, note in read(self):
                if 0 <= row - top < len(rows) and 0 <= column - left < len(rows[0]):
                    value = self.values[row - top][column - left]
                    if isinstance(value, int | float) and not isinstance(value, bool):
                        rows[row - top][column - left] = shown(value, note)
        except (BadZipFile, ElementTree.ParseError, LookupError, ValueError) as error:
            raise _damaged(self.path, error) from None
        return rows


def read_sheets(path: Path) -> list[Sheet]:
    try:
        with within_limit(path).open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = [book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names]
    except CalamineError as error:
        raise _damaged(path, error) from None
    return [Sheet(path, x.name, x.start or (0, 0), x.to_python()) for x in sheets]


def _readers(path: Path) -> tuple[Callable[[Sheet], Cells], Callable[[float, str], str]]:
    """By the file's contents, as Calamine chooses."""
    if head_of(path, 2) != b"PK":
        return _xls_formats, formatted
    with ZipFile(path) as archive:
        is_ods = "content.xml" in archive.namelist()
    return (_ods_texts, as_displayed) if is_ods else (_xlsx_formats, formatted)


def _xlsx_formats(sheet: Sheet) -> Cells:
    with ZipFile(sheet.path) as archive:
        parts = {name.lower(): name for name in archive.namelist()}

        def tree(name: str) -> ElementTree.Element:
            return ElementTree.fromstring(archive.read(parts[name]) if name in parts else "<none/>")

        styles = tree("xl/styles.xml")
        codes = _BUILT_IN_FORMATS | {
            x.attrib["numFmtId"]: x.attrib["formatCode"]
            for x in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        masks = {
            str(index): code
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
            if is_digit_mask(code := codes.get(style.get("numFmtId", ""), ""))
        }
        if not masks:
            return
        entries = {x.get("name"): x for x in tree("xl/workbook.xml").iterfind(".//{*}sheet")}
        targets = {x.get("Id"): x.attrib["Target"] for x in tree("xl/_rels/workbook.xml.rels")}
        part = PurePosixPath("/xl", targets[_attribute(entries[sheet.name], "id")])
        with archive.open(parts[str(part)[1:].lower()]) as file:
            row = 0
            for _, element in ElementTree.iterparse(file):
                if _tag(element) == "row":
                    # A row or a cell that gives no place follows the one before.
                    row, column = int(element.get("r", row + 1)), 0
                    for cell in element.iterfind("{*}c"):
                        column = _column_number(cell.get("r", "")) or column + 1
                        if mask := masks.get(cell.get("s", "0")):
                            yield row - 1, column - 1, mask
                    element.clear()


def _xls_formats(sheet: Sheet) -> Cells:
    import xlrd

    try:
        book = xlrd.open_workbook(sheet.path, io.StringIO(), formatting_info=True)
    except Exception as error:  # Its errors share no base class.
        raise _damaged(sheet.path, error) from None
    codes = [book.format_map[style.format_key].format_str or "" for style in book.xf_list]
    cells = book.sheet_by_name(sheet.name)
    for row in range(cells.nrows):
        for column in range(cells.ncols):
            yield row, column, codes[cells.cell_xf_index(row, column)]


def _ods_texts(sheet: Sheet) -> Cells:
    """This format stores what each cell displays."""
    height, width = sheet.corner[0] + len(sheet.values), sheet.corner[1] + len(sheet.values[0])
    with ZipFile(sheet.path) as archive, archive.open("content.xml") as file:
        name, row = "", 0
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if (event, _tag(element)) == ("start", "table"):
                name, row = _attribute(element, "name"), 0
            elif (event, _tag(element)) == ("end", "table-row"):
                top, column = row, 0
                row += int(_attribute(element, "number-rows-repeated") or 1)
                for cell in element if name == sheet.name else ():
                    left = column
                    column += int(_attribute(cell, "number-columns-repeated") or 1)
                    if _attribute(cell, "value-type") == "float":
                        text = "".join(x for p in cell.iterfind("{*}p") for x in p.itertext())
                        places = range(top, min(row, height)), range(left, min(column, width))
                        yield from ((*place, text) for place in itertools.product(*places))
                element.clear()


def _column_number(reference: str) -> int:
    """28 for AB7."""
    letters = reference.rstrip("0123456789").upper()
    return functools.reduce(lambda number, x: 26 * number + ord(x) - ord("A") + 1, letters, 0)


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _attribute(element: ElementTree.Element, name: str) -> str:
    """In any namespace."""
    return next((x for key, x in element.items() if key.rpartition("}")[2] == name), "")


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path}: not a workbook ({error}); save it again")
