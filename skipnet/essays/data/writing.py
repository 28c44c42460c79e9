"""A CSV file that a spreadsheet opens as text and numbers, never as formulas."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from runkit.storage.files import replacing
from runkit.storage.outputs import head_of

_FORMULA = re.compile(r"[\t\r]|\s*[=@+\-\uff1d\uff20\uff0b\uff0d]")
_SIGNED_NUMBER = re.compile(r"[+-]\d+([.,]\d+)?([eE][+-]?\d+)?")
_SCORED_HEADER = re.compile(
    rb'\xef\xbb\xbf("[^"]*")+(,("[^"]*")+)*?,"predicted_score"(,"predicted_[^"]*")*,"review_reason"'
    rb'(,"provisional_[^"]*")+\r\n'
)


def is_scored_table(path: Path) -> bool:
    """As `score` wrote it. One that a spreadsheet has saved since may hold a reviewer's work."""
    return bool(_SCORED_HEADER.match(head_of(path, 1 << 20)))


def write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    # Excel needs the byte-order mark. Quoting keeps a cell whole under any locale's separator.
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_escaped, row) for row in rows)


def _escaped(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell) else cell
