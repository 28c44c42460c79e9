"""Which of a table's first rows is its header, where a title or a row of data has its words too."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from runkit.errors import UserError

LINES_BEFORE_HEADER = 20
ROWS_OF_EVIDENCE = 50
PROSE_WORDS, PROSE_CHARACTERS = 5, 40
USUAL_SHARE = 0.75
"""Of a column's cells: so many of one kind make it a column of that kind."""

type Kind = Literal["blank", "number", "code", "name", "prose"]
type Rows = Sequence[list[str]]


class Candidate(NamedTuple):
    """A row that names every needed column."""

    number: int
    """Of its line or row, from 1."""
    names: list[str]
    needed: list[int]
    """The places of the needed columns."""
    below: dict[int, list[str]]
    """The first rows under it that are not blank, by number."""
    separator: str = ""

    def rows_from(self, number: int) -> Rows:
        return [cells for own, cells in self.below.items() if own >= number]

    def fits(self, rows: Rows) -> bool:
        """Whether most of the rows have its columns, and no more."""
        fitting = [
            max(self.needed) < len(cells) and not _filled(cells[len(self.names) :])
            for cells in rows
        ]
        return 2 * sum(fitting) > len(rows)

    def heads_prose(self, rows: Rows) -> bool:
        return any(_usual_kind(rows, place) == "prose" for place in self.needed)


def choose_header(candidates: Sequence[Candidate], where: str) -> Candidate:
    """The candidate that the rows below bear out.

    Args:
        candidates: One or more, from the top down.
        where: What goes before a number in messages, such as "marks.csv, line".

    Raises:
        UserError: If the data does not settle it, or points to a row that is no candidate.
    """
    chosen, doubted = candidates[0], None
    for later in candidates[1:]:
        if (verdict := _is_title(chosen, later)) is None:
            doubted = doubted or later.number
        elif verdict:
            chosen, doubted = later, None
    if rival := doubted or _header_under(chosen):
        raise UserError(
            f"{where}s {chosen.number} and {rival}: either could be the header; delete the one "
            "that is a title, or move a row of data further down"
        )
    return chosen


def _is_title(earlier: Candidate, later: Candidate) -> bool | None:
    """Whether `later` is the header, and not a row of data. None if the data does not say."""
    # One that starts no row is the same line again, or lies inside a quoted cell.
    if later.number not in earlier.below or later.names == earlier.names:
        return False
    body, as_data = later.rows_from(0), earlier.rows_from(later.number)
    if not body and len(earlier.below) == 1 and set(map(_kind, later.names)) == {"name"}:
        return None
    if not (later.fits(body) and earlier.fits(as_data)):
        return later.fits(body)

    alike, unlike = _likeness(later.names, body)
    rows_above = [
        cells
        for number, cells in earlier.below.items()
        if number < later.number and _filled(cells) >= _filled(later.names)
    ]
    for_data = len(alike) + sum(bool(_likeness(cells, body)[0]) for cells in rows_above)
    # In a needed column, a header's name and a one-word answer look the same.
    odd_cells = len(unlike - set(later.needed))
    better_columns = (later.heads_prose(body) and not earlier.heads_prose(as_data[1:])) + (
        _filled(later.names) > _filled(earlier.names)
    )
    if odd_cells + better_columns > for_data:
        return True
    return False if for_data > odd_cells and not better_columns else None


def _header_under(title: Candidate) -> int | None:
    """The next row's number, if it is a header that lacks a needed name, such as id,composition."""
    number = min(title.below, default=0)
    body = title.rows_from(number + 1)
    if not body or title.heads_prose(body) or title.below[number] == title.names:
        return None
    alike, unlike = _likeness(title.below[number], body)
    names_needed = len(unlike) > 1 and unlike & set(title.needed)
    names_prose = any(_usual_kind(body, place) == "prose" for place in unlike)
    return number if not alike and (names_needed or names_prose) else None


def _likeness(cells: list[str], body: Rows) -> tuple[set[int], set[int]]:
    """The places where a row is like the data below it, and those where it is like their name."""
    alike, unlike = set(), set()
    for place, cell in enumerate(cells):
        own, usual = _kind(cell), _usual_kind(body, place)
        if own == "blank":
            continue
        if own == usual != "name" or cell.strip() in _column(body, place):
            alike.add(place)
        elif own in ("name", "code") and usual in ("number", "code", "prose"):
            unlike.add(place)
    return alike, unlike


def _usual_kind(rows: Rows, place: int) -> Kind | None:
    kinds = Counter(map(_kind, _column(rows, place)))
    return next((kind for kind, n in kinds.items() if n >= USUAL_SHARE * kinds.total()), None)


def _column(rows: Rows, place: int) -> list[str]:
    return [cell for cells in rows if place < len(cells) and (cell := cells[place].strip())]


def _kind(cell: str) -> Kind:
    if not (cell := cell.strip()):
        return "blank"
    if len(cell) > PROSE_CHARACTERS or len(cell.split()) >= PROSE_WORDS:
        return "prose"
    if any(map(str.isdigit, cell)):
        return "code" if any(map(str.isalpha, cell)) else "number"
    # A column's name is not a sentence.
    return "prose" if " " in cell and cell[-1] in ".!" else "name"


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
