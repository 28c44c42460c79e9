"""A CSV, TSV, xlsx, JSON Lines or JSON table, as people save them.

Column names match in any letter case, and with spaces, hyphens or underscores between words.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook

from runkit.errors import UserError
from runkit.files import read_text, within_limit
from skipnet.delimited import SEPARATORS, header_cells, split

LINES_BEFORE_HEADER = 20
type Needs = Sequence[Sequence[str]]
"""For each column that a table must have, the names that it may go by."""


class Row(NamedTuple):
    where: str
    """The file and line, for messages."""
    cells: dict[str, str]


class Table(NamedTuple):
    """Every column, and every row that is not blank."""

    path: Path
    names: list[str]
    wheres: list[str]
    rows: list[list[str]]

    def has(self, column: str) -> bool:
        return _has(self.names, [[column]])

    def column(self, name: str) -> list[str]:
        place = _place(str(self.path), self.names, name)
        return [cells[place].strip() for cells in self.rows]


def read_table(path: Path, columns: Sequence[str], header: Sequence[str] = ()) -> list[Row]:
    table = load_table(path, [[column] for column in columns], header)
    rows = zip(table.wheres, *map(table.column, columns), strict=True)
    return [Row(where, dict(zip(columns, cells, strict=True))) for where, *cells in rows]


def load_table(
    path: Path, needs: Needs, header: Sequence[str] = (), read: Callable[[Path], str] = read_text
) -> Table:
    """`header` names the columns of a tab-separated file that may have no header line."""
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _from_records(path, list(read_records(path, read)), needs)
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        return _from_workbook(path, needs)
    lines = read(path).split("\n")
    found = _find_header(lines, needs)
    if found is None and not header:
        raise _no_header(path, needs, lines[0])
    start, separator, names = found or (0, "\t", list(header))
    rows = split(path, lines, start, separator, len(names))
    return _checked(path, names, ((f"{path}, line {n}", cells) for n, cells in rows), needs)


def read_records(path: Path, read: Callable[[Path], str] = read_text) -> Iterator[tuple[str, Any]]:
    """The objects of a JSON Lines file, or of one JSON list or mapping of them."""
    text, decoder, position, line = read(path), json.JSONDecoder(), 0, 1
    while match := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, match.start())
        try:
            value, position = decoder.raw_decode(text, match.start())
        except ValueError as error:
            raise UserError(f"{path}: not JSON: {error}") from None
        if isinstance(value, dict) and value and all(isinstance(v, dict) for v in value.values()):
            value = list(value.values())
        if isinstance(value, list):
            yield from ((f"{path}, record {n}", record) for n, record in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", match.start(), position)


def row_of(where: str, record: Any, columns: Sequence[str]) -> Row:
    table = _from_records(Path(where), [(where, record)], [[column] for column in columns])
    return Row(where, {column: table.column(column)[0] for column in columns})


def plain_label(value: object) -> str:
    """One spelling for a cell that names something. A spreadsheet may save 3 as 3.0 or 3E+00."""
    plain = " ".join(unicodedata.normalize("NFKC", str(value)).split()).casefold().removesuffix(".")
    if re.fullmatch(r"-?\d(\.\d+)?e[+-]\d\d", plain):
        return f"{float(plain):.15g}"
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", plain)


@functools.lru_cache(1024)
def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _from_records(path: Path, records: list[tuple[str, Any]], needs: Needs) -> Table:
    names: dict[str, str] = {}
    keyed = []
    for where, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{where}: not a JSON object; give one object for each example")
        for choices in needs:
            if not _has(list(record), [choices]):
                raise UserError(f"{where}: has no column {choices[0]!r} among {', '.join(record)}")
        cells: dict[str, Any] = {}
        for name, value in record.items():
            # Two spellings in one record stay two columns.
            key = f"_{name}" if column_key(name) in cells else column_key(name)
            cells[key] = value
            names.setdefault(key, name)
        keyed.append(cells)
    rows = [[_as_text(record.get(key)) for key in names] for record in keyed]
    header = list(names.values()) or [choices[0] for choices in needs]
    return Table(path, header, [where for where, _ in records], rows)


def _from_workbook(path: Path, needs: Needs) -> Table:
    try:
        with within_limit(path).open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False)
                for name in book.sheet_names
            }
    except CalamineError as error:
        raise UserError(f"{path}: not a workbook ({error}); save it again") from None
    tables, first = {}, ""
    for name, sheet in sheets.items():
        rows = [[_sheet_text(cell) for cell in row] for row in sheet.to_python()]
        first = first or " ".join(rows[0] if rows else ())
        heads = (n for n, row in enumerate(rows[:LINES_BEFORE_HEADER]) if _has(row, needs))
        if (head := max(heads, key=lambda n: sum(map(bool, rows[n])), default=None)) is not None:
            numbered = enumerate(rows[head + 1 :], (sheet.start or [0])[0] + head + 2)
            body = ((f"{path}, {name}, row {number}", cells) for number, cells in numbered)
            tables[name] = _checked(path, rows[head], body, needs)
    if not tables:
        raise _no_header(path, needs, first)
    if len(tables) > 1:
        raise UserError(f"{path}: the sheets {', '.join(tables)} all fit; save one on its own")
    return tables.popitem()[1]


def _checked(
    path: Path, names: list[str], rows: Iterable[tuple[str, list[str]]], needs: Needs
) -> Table:
    needed = {column_key(name) for choices in needs for name in choices}
    fewest = 1 + max(place for place, name in enumerate(names) if column_key(name) in needed)
    table = Table(path, names, [], [])
    for where, cells in rows:
        if any(cell.strip() for cell in cells) and cells != names:
            if len(cells) < fewest or any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{where}: has {len(cells)} cells under {len(names)} columns; "
                    "quote any text that holds the separator or a line break"
                )
            table.wheres.append(where)
            table.rows.append([*cells, *[""] * len(names)][: len(names)])
    return table


def _find_header(lines: list[str], needs: Needs) -> tuple[int, str, list[str]] | None:
    """The first line that some separator splits into the needed columns, and what follows it."""
    lone = None
    for index, line in enumerate(lines[:LINES_BEFORE_HEADER]):
        for separator in SEPARATORS:
            if _has(names := header_cells(line, separator), needs):
                if sum(map(bool, names)) > 1:
                    return index + 1, separator, names
                # One word may be a title. A single column's rows may hold bare commas.
                lone = lone or (index + 1, separator if len(names) > 1 else "\x1f", names)
    return lone


def _no_header(path: Path, needs: Needs, first: str) -> UserError:
    return UserError(
        f"{path}: no header line has the columns {', '.join(choices[0] for choices in needs)}; "
        f"the file starts with {first[:80]!r}"
    )


def _has(names: Sequence[str], needs: Needs) -> bool:
    keys = set(map(column_key, names))
    return all(keys & set(map(column_key, choices)) for choices in needs)


def _place(where: str, names: Sequence[str], column: str) -> int:
    places = [place for place, name in enumerate(names) if column_key(name) == column_key(column)]
    if len(places) != 1:
        count = "no" if not places else "more than one"
        raise UserError(f"{where}: has {count} column {column!r} among {', '.join(names)}")
    return places[0]


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _sheet_text(value: Any) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)
