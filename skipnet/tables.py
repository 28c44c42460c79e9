"""Named columns from a CSV, TSV, JSON Lines or JSON file, as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runkit.errors import UserError
from runkit.files import read_text

SEPARATORS = "\t,;|"
LINES_BEFORE_HEADER = 20
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    where: str
    """The file and line, for messages."""
    cells: dict[str, str]


def read_table(path: Path, columns: Sequence[str], header: Sequence[str] = ()) -> list[Row]:
    """The rows that are not blank. Column names match in any letter case.

    `header` names the columns of a tab-separated file that may have no header line.
    """
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return [row_of(where, record, columns) for where, record in read_records(path)]
    lines = read_text(path).split("\n")
    found = _find_header(lines, columns)
    if found is None and not header:
        raise UserError(
            f"{path}: no header line has the columns {', '.join(columns)}; "
            f"the file starts with {lines[0][:80]!r}"
        )
    start, separator, names = found or (0, "\t", list(header))
    places = [_place(str(path), names, column) for column in columns]
    rows = []
    for number, cells in _split(path, lines, start, separator, len(names)):
        if any(cell.strip() for cell in cells) and cells != names:
            where = f"{path}, line {number}"
            if len(cells) <= max(places) or any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{where}: has {len(cells)} cells under {len(names)} columns; "
                    f"quote any text that holds {separator!r}"
                )
            values = (cells[place].strip() for place in places)
            rows.append(Row(where, dict(zip(columns, values, strict=True))))
    return rows


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """The objects of a JSON Lines file, or of one JSON list or mapping of them."""
    text, decoder, position, line = read_text(path), json.JSONDecoder(), 0, 1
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
    if not isinstance(record, dict):
        raise UserError(f"{where}: not a JSON object; give one object for each example")
    values = list(record.values())
    cells = (values[_place(where, list(record), column)] for column in columns)
    texts = ("" if c is None else c if isinstance(c, str) else json.dumps(c) for c in cells)
    return Row(where, {column: text.strip() for column, text in zip(columns, texts, strict=True)})


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _place(where: str, names: Sequence[str], column: str) -> int:
    places = [place for place, name in enumerate(names) if _key(name) == _key(column)]
    if len(places) != 1:
        count = "no" if not places else "more than one"
        raise UserError(f"{where}: has {count} column {column!r} among {', '.join(names)}")
    return places[0]


def _find_header(lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """The first line that some separator splits into the wanted columns, and what follows it."""
    for index, line in enumerate(lines[:LINES_BEFORE_HEADER]):
        for separator in SEPARATORS:
            names = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            if set(map(_key, columns)) <= set(map(_key, names)):
                return index + 1, separator, names
    return None


def _split(
    path: Path, lines: list[str], start: int, separator: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    if separator == "\t" and _has_bare_quotes(lines[start:], width):
        yield from enumerate((line.split("\t") for line in lines[start:]), start + 1)
        return
    text = "\n".join(lines[start:])
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}; check its quote marks") from None


def _has_bare_quotes(lines: list[str], width: int) -> bool:
    """In files such as GLUE's a line is a row and a quote mark is text, even one left open."""
    rows = [line.split("\t") for line in lines if line.strip()]
    return all(len(cells) == width for cells in rows) and any(
        '"' in cell and not _QUOTED.fullmatch(cell) for cells in rows for cell in cells
    )
