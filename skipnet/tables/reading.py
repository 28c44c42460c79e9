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

from runkit.errors import UserError
from skipnet.tables.delimited import ONE_COLUMN, SEPARATORS, first_rows, header_cells, split
from skipnet.tables.headers import LINES_BEFORE_HEADER, ROWS_OF_EVIDENCE, Candidate, choose_header
from skipnet.tables.text_files import read_utf8
from skipnet.tables.workbooks import WORKBOOK_SUFFIXES, read_sheets

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

type Needs = Sequence[Sequence[str]]
"""For each column that a table must have, the names that it may go by."""


class Row(NamedTuple):
    where: str
    """The file and line, for messages."""
    cells: dict[str, str]


class Place(NamedTuple):
    """Where a table lies in a workbook."""

    sheet: str
    rows: Sequence[int]
    """From 1, and the header's first."""


class Table(NamedTuple):
    """Every column, and every row that is not blank."""

    path: Path
    names: list[str]
    wheres: list[str]
    rows: list[list[str]]
    place: Place | None = None

    def has(self, column: str) -> bool:
        return _has(self.names, [[column]])

    def column(self, name: str) -> list[str]:
        """The cells under `name`, which must fit exactly one column."""
        if len(places := _needed_places(self.names, [[name]])) != 1:
            count, names = "more than one" if places else "no", ", ".join(self.names)
            raise UserError(f"{self.path}: has {count} column {name!r} among {names}")
        return [cells[places[0]].strip() for cells in self.rows]


def read_table(path: Path, columns: Sequence[str], header: Sequence[str] = ()) -> list[Row]:
    """The cells of `columns` in each row of a file. `header` is as in `load_table`."""
    table = load_table(path, [[column] for column in columns], header)
    rows = zip(table.wheres, *map(table.column, columns), strict=True)
    return [Row(where, dict(zip(columns, cells, strict=True))) for where, *cells in rows]


def load_table(
    path: Path, needs: Needs, header: Sequence[str] = (), read: Callable[[Path], str] = read_utf8
) -> Table:
    """Reads a file by its extension. `header` names the columns of a TSV file that has none."""
    if path.suffix.lower() in JSON_SUFFIXES:
        return _from_records(path, list(read_records(path, read)), needs)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _from_workbook(path, needs)
    lines = read(path).split("\n")
    if candidates := list(_header_lines(lines, needs)):
        start, names, *_, separator = choose_header(candidates, f"{path}, line")
    elif header:
        start, names, separator = 0, list(header), "\t"
    else:
        cells = (re.split(r"[,;\t]", line[:2000]) for line in lines[:LINES_BEFORE_HEADER])
        raise _no_header(path, needs, [[x.strip(' "\r') for x in own] for own in cells])
    rows = split(path, lines, start, separator, len(names))
    return _checked(path, names, ((f"{path}, line {n}", cells) for n, cells in rows), needs)


def read_records(path: Path, read: Callable[[Path], str] = read_utf8) -> Iterator[tuple[str, Any]]:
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
    """The cells of `columns` in one of `read_records`' objects."""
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
    fitting, first = [], []
    for sheet in read_sheets(path):
        rows = sheet.unformatted(LINES_BEFORE_HEADER + ROWS_OF_EVIDENCE)
        first += rows[:LINES_BEFORE_HEADER]
        numbered = list(enumerate(rows, sheet.corner[0] + 1))
        if candidates := [
            _candidate(number, names, numbered[index + 1 :], needs)
            for index, (number, names) in enumerate(numbered[:LINES_BEFORE_HEADER])
            if _has(names, needs)
        ]:
            fitting.append((sheet, candidates))
    if not fitting:
        raise _no_header(path, needs, first)
    if len(fitting) > 1:
        names = ", ".join(sheet.name for sheet, _ in fitting)
        raise UserError(f"{path}: the sheets {names} all fit; save one on its own")
    [(sheet, candidates)] = fitting
    number = choose_header(candidates, where := f"{path}, {sheet.name}, row").number
    header, *rows = sheet.as_shown()[number - sheet.corner[0] - 1 :]
    numbers = {f"{where} {n}": n for n in range(number + 1, number + 1 + len(rows))}
    table = _checked(path, header, zip(numbers, rows, strict=True), needs)
    return table._replace(
        place=Place(sheet.name, [number, *map(numbers.__getitem__, table.wheres)])
    )


def _checked(
    path: Path, names: list[str], rows: Iterable[tuple[str, list[str]]], needs: Needs
) -> Table:
    fewest = 1 + max(_needed_places(names, needs))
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


def _header_lines(lines: list[str], needs: Needs) -> Iterator[Candidate]:
    for number, line in enumerate(lines[:LINES_BEFORE_HEADER], 1):
        splits = {separator: header_cells(line, separator) for separator in SEPARATORS}
        if fitting := [separator for separator, names in splits.items() if _has(names, needs)]:
            separator = max(fitting, key=lambda separator: len(splits[separator]))
            names = splits[separator]
            # A single column's rows may hold bare commas.
            separator = separator if len(names) > 1 else ONE_COLUMN
            below = first_rows(lines, number, separator, len(names), ROWS_OF_EVIDENCE)
            yield _candidate(number, names, below, needs)._replace(separator=separator)


def _candidate(number: int, names: list[str], below: Iterable[tuple], needs: Needs) -> Candidate:
    rows = {own: cells for own, cells in below if any(cell.strip() for cell in cells)}
    return Candidate(number, names, _needed_places(names, needs), rows)


def _needed_places(names: Sequence[str], needs: Needs) -> list[int]:
    needed = {column_key(name) for choices in needs for name in choices}
    return [place for place, name in enumerate(names) if column_key(name) in needed]


def _no_header(path: Path, needs: Needs, rows: Sequence[Sequence[str]]) -> UserError:
    """`rows` are the first ones. One with some of the columns is taken for the header."""
    for names in rows:
        missing = [choices[0] for choices in needs if not _has(names, [choices])]
        if len(missing) < len(needs):
            return UserError(
                f"{path}: has no column named {', '.join(missing)}, only {', '.join(names)[:200]}; "
                "rename the right one"
            )
    return UserError(
        f"{path}: no header line has the columns {', '.join(choices[0] for choices in needs)}; "
        f"the file starts with {' '.join(rows[0] if rows else ())[:80]!r}"
    )


def _has(names: Sequence[str], needs: Needs) -> bool:
    keys = set(map(column_key, names))
    return all(keys & set(map(column_key, choices)) for choices in needs)


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
