"""Scores as people write them: numbers, or grades such as B+, which count by their rank."""

import re
from collections.abc import Sequence

import numpy as np

from runkit.errors import UserError
from skipnet.tables import Table, plain_label

type Grades = tuple[str, ...]
"""From the lowest, which counts as 0, to the highest. Empty for a column of numbers."""

_NO_SCORE = {"", "na", "n/a", "nan", "null", "-"}
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*|,\d\d?)?|\.\d+)([eE][+-]?\d\d?)?", re.ASCII)
_OUT_OF = re.compile(r"(?<=\d)\s*(%|/\s*\d+)$")
_USUAL = [
    tuple(grades.split())
    for grades in (
        "F D C B A",
        "F E D C B A A*",
        "U E D C B A A*",
        "U G F E D C B A A*",
        "F D- D D+ C- C C+ B- B B+ A- A A+",
        "F- F F+ D- D D+ C- C C+ B- B B+ A- A A+",
        "F E- E E+ D- D D+ C- C C+ B- B B+ A- A A+",
        "A1 A2 B1 B2 C1 C2",
        "A1 A1+ A2 A2+ B1 B1+ B2 B2+ C1 C1+ C2",
        "low medium high",
        "fail pass merit distinction",
        "poor fair good excellent",
        "emerging developing proficient advanced",
        "beginning developing proficient advanced",
        "beginning emerging developing proficient advanced",
        "novice apprentice proficient distinguished",
        "beginner intermediate advanced",
        "emerging expected exceeding",
        "below approaching meets exceeds",
    )
]


def grades_in(table: Table, columns: Sequence[str], given: Sequence[str] | None) -> Grades:
    """The grades that the columns share: `given`, or else the usual ones that fit most cells."""
    cells = [c for name in columns for c in table.column(name) if c.casefold() not in _NO_SCORE]
    keys = [_key(cell) for cell in cells]
    if given:
        if len(ranks := _ranks(given)) < max(2, len(given)):
            raise UserError("--grades: list two or more, each once, from the lowest to the highest")
        if any(key in ranks for key in keys):
            return tuple(given)
    fits = [sum(key in ranks for key in keys) for ranks in map(_ranks, _USUAL)]
    numbers = sum(bool(_NUMBER.match(cell)) for cell in cells)
    return _USUAL[np.argmax(fits)] if max(fits) > numbers else ()


def read_scores(table: Table, column: str, grades: Grades) -> np.ndarray:
    """A column's scores as numbers, with NaN where a row has none."""
    cells, ranks = table.column(column), _ranks(grades)
    if not grades and len({m[1].replace(" ", "") for c in cells if (m := _OUT_OF.search(c))}) == 1:
        cells = [_OUT_OF.sub("", cell) for cell in cells]
    values = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        if grades and _key(cell) in ranks:
            values[row] = ranks[_key(cell)]
        elif not grades and _NUMBER.fullmatch(cell):
            values[row] = float(cell.replace(",", "."))
        elif cell.casefold() not in _NO_SCORE:
            wanted = f"one of {' '.join(grades)}" if grades else "a number"
            raise UserError(
                f"{table.wheres[row]}: {column} is {cell[:40]!r}; give {wanted}, leave it empty, "
                "or train with --grades LOWEST ... HIGHEST"
            )
    return values


def as_written(score: float, grades: Grades) -> float | str:
    return grades[round(score)] if grades else score


def rank_of(grade: str, grades: Grades) -> int | None:
    return _ranks(grades).get(_key(grade))


def _ranks(grades: Sequence[str]) -> dict[str, int]:
    return {_key(grade): rank for rank, grade in enumerate(grades)}


def _key(grade: str) -> str:
    return re.sub("[\u2010-\u2014\u2212]", "-", plain_label(grade)).replace(" ", "")
