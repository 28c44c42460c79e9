"""Lines of separated cells, with or without quoting."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from runkit.errors import UserError

SEPARATORS = "\t,;|"
ONE_COLUMN = "\x1f"
"""A separator that no line holds."""
LINES_PER_ROW = 20
"""Enough for an essay's paragraphs. It bounds the work of looking at the first rows."""
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def header_cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))


def split(
    path: Path, lines: list[str], start: int, separator: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row from `lines[start]` on."""
    try:
        yield from _rows(lines[start:], start, separator, width, strict=True)
    except csv.Error as error:
        raise UserError(f"{path}, {error}; check its quote marks") from None


def first_rows(
    lines: list[str], start: int, separator: str, width: int, count: int
) -> list[tuple[int, list[str]]]:
    """As `split` gives them, for a header that may be the wrong one. Nothing is refused."""
    rows = _rows(lines[start : start + LINES_PER_ROW * count], start, separator, width, False)
    return list(itertools.islice(rows, count))


def _rows(
    lines: list[str], start: int, separator: str, width: int, strict: bool
) -> Iterator[tuple[int, list[str]]]:
    if separator == "\t" and (rows := _with_bare_quotes(lines, width)):
        yield from enumerate(rows, start + 1)
        return
    text = "\n".join(lines)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {number}: {error}") from None


def _with_bare_quotes(lines: list[str], width: int) -> list[list[str]] | None:
    """In files such as GLUE's and ASAP's a line is a row, even if it leaves a quote open."""
    rows = [line.split("\t") for line in lines]
    if any(len(cells) != width for cells in rows if "".join(cells).strip()):
        return None
    quoting = [cell for cells in rows for cell in cells if '"' in cell]
    if all(map(_QUOTED.fullmatch, quoting)):
        return None
    if sum(map(_is_wrapped, quoting)) <= len(quoting) / 2:
        return rows
    return [[c[1:-1].replace('""', '"') if _is_wrapped(c) else c for c in cells] for cells in rows]


def _is_wrapped(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"'
