"""A table with columns added, as a workbook. One that came from a workbook keeps its sheets."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from runkit.errors import UserError
from runkit.storage.files import replacing
from runkit.storage.outputs import output_path
from skipnet.tables.reading import Table

MARK = b"written by skipnet"
"""The archive's comment. A spreadsheet drops it on saving, so somebody's work is never replaced."""
MAX_CHARACTERS = 32_767
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

type Cell = str | float | None


def workbook_path(out: str | Path, command: str, *sources: Path) -> Path:
    """The path of a workbook that `command` may write: a new one, or one as it left it."""
    return output_path(out, f"a workbook as {command} left it", _is_ours, inputs=sources)


def write_workbook(
    path: Path, table: Table, names: Sequence[str], rows: Sequence[Sequence[Cell]]
) -> None:
    """Write `table` with the columns `names`, whose cells are in `rows`. Text stays text."""
    import openpyxl

    if table.place and table.path.suffix.lower() in (".xlsx", ".xlsm"):
        book = _opened(table.path)
        sheet, numbers = book[table.place.sheet], table.place.rows
        used = (c for row in sheet.iter_rows(numbers[0]) for c in row if c.value is not None)
        first = 1 + max(cell.column for cell in used)
        first = max([first, *(1 + merged.max_col for merged in sheet.merged_cells.ranges)])
    else:
        sheet, numbers = (book := openpyxl.Workbook()).active, range(1, len(rows) + 2)
        names, first = [*table.names, *names], 1
        rows = [[*own, *new] for own, new in zip(table.rows, rows, strict=True)]
    wheres = [str(table.path), *table.wheres]
    for number, cells, where in zip(numbers, [names, *rows], wheres, strict=True):
        for column, value in enumerate(cells, first):
            _fill(sheet.cell(number, column), value, where)
    with replacing(path) as partial:
        book.save(partial)
        with ZipFile(partial, "a") as archive:
            archive.comment = MARK


def _opened(path: Path) -> Any:
    import openpyxl

    try:
        with path.open("rb") as file:
            return openpyxl.load_workbook(file, rich_text=True)
    except Exception as error:  # Its errors share no base class.
        raise UserError(f"{path}: cannot be copied ({error}); give an --out in .csv") from None


def _fill(cell: Any, value: Cell, where: str) -> None:
    if not isinstance(value, str):
        cell.value = value
    elif len(value) > MAX_CHARACTERS:
        raise UserError(f"{where}: has more text than a workbook's cell; give an --out in .csv")
    elif value:
        cell.value = _CONTROL.sub(" ", value)
        cell.data_type = "s"


def _is_ours(path: Path) -> bool:
    try:
        with ZipFile(path) as archive:
            return archive.comment == MARK
    except BadZipFile:
        return False
