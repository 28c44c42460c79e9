"""A CSV file that a spreadsheet opens as text and numbers, never as formulas."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from runkit.errors import UserError
from runkit.storage.files import replacing
from runkit.storage.outputs import head_of, output_path
from skipnet.tables.reading import Table

_FORMULA = re.compile(r"[\t\r]|\s*[=@+\-\uff1d\uff20\uff0b\uff0d]")
_SIGNED_NUMBER = re.compile(r"[+-]\d+([.,]\d+)?([eE][+-]?\d+)?")
_ANY_COLUMNS = rb'\xef\xbb\xbf("[^"]*")+(,("[^"]*")+)*?,'


def csv_path(out: str | Path, command: str, added: bytes, *sources: Path) -> Path:
    """The path of a CSV file that `command` may write: a new one, or one as it left it.

    One that a spreadsheet has saved since may hold somebody's work.

    Args:
        out: What the user asked for.
        command: Its name, for messages.
        added: A pattern for the quoted names of the columns that it adds.
        *sources: The tables that it reads.

    Raises:
        UserError: If `out` does not end in .csv, or is any other file.
    """
    if Path(out).suffix.lower() != ".csv":
        raise UserError(f"{out}: give an --out that ends in .csv")

    def is_ours(path: Path) -> bool:
        return bool(re.match(_ANY_COLUMNS + added + rb"\r\n", head_of(path, 1 << 20)))

    return output_path(out, f"a table that {command} wrote", is_ours, inputs=sources)


def header_with(table: Table, added: Sequence[str]) -> list[str]:
    """The table's column names and then `added`. It is a `UserError` if it has one of those."""
    if clash := next(filter(table.has, added), None):
        raise UserError(f"{table.path}: has a column {clash} already; rename or remove it")
    return [*table.names, *added]


def write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Write `rows`, with an apostrophe before any cell that would be read as a formula."""
    # Excel needs the byte-order mark. Quoting keeps a cell whole under any locale's separator.
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_escaped, row) for row in rows)


def _escaped(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell) else cell
