"""Essays, their prompts and their scores, from a user's table."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt64

from runkit.cli.console import say
from runkit.errors import UserError
from skipnet.essays.data.grades import Grades, grades_in, read_scores
from skipnet.essays.results import LeftOut
from skipnet.essays.settings import EssayColumns, ScoredColumns
from skipnet.tables import Table, column_key, load_table, plain_label, read_utf8_or_windows

MAX_ESSAYS = 200_000
MAX_CHARACTERS = 200_000
MAX_GROUPS = 100
ONLY_PROMPT = "all"

_TEXT = ("essay", "text", "full_text", "essay_text", "response", "answer")
_SCORE = ("score", "domain1_score", "human_score", "holistic_score", "final_score", "mark", "label")
_OTHER_SCORE = ("holistic_essay_score", "overall", "letter_grade", "grade")
"""Tried in this order, if the table has none of the above."""
_SOURCE = ["prompt", "question", "prompt_text", "assignment", "passage", "source_text"]
_SOURCE += [f"source_text_{number}" for number in range(1, 5)]
_PROMPT = ("essay_set", "prompt_id", "prompt_name", "prompt", "question", "topic", "task")
_RATERS = (("rater1_domain1", "rater2_domain1"), ("rater1", "rater2"), ("rater_1", "rater_2"))


@dataclass(frozen=True)
class Essays:
    """Essays with their prompts, places in the file, and scores. A missing score is NaN."""

    texts: np.ndarray
    prompts: np.ndarray
    wheres: np.ndarray
    scores: Float[np.ndarray, "essays columns"]
    raters: Float[np.ndarray, "essays columns 2"]
    groups: dict[str, np.ndarray] = field(default_factory=dict)
    grades: Sequence[Grades] = ()
    """For each score column."""

    @classmethod
    def of(cls, texts: Sequence[str], prompts: Sequence[object], wheres: Sequence[str]) -> "Essays":
        if len(texts) > MAX_ESSAYS:
            raise UserError(f"{wheres[MAX_ESSAYS]}: is past the limit of {MAX_ESSAYS:,} essays")
        names = [plain_label(prompt) for prompt in prompts]
        for text, name, where in zip(texts, names, wheres, strict=True):
            if len(text) > MAX_CHARACTERS:
                raise UserError(f"{where}: is over the limit of {MAX_CHARACTERS:,} characters")
            if not name:
                raise UserError(f"{where}: names no prompt; fill it in")
        cells, unscored = np.array([texts, names, wheres], object), np.zeros((len(texts), 0, 2))
        return cls(cells[0], cells[1], cells[2], unscored[..., 0], unscored)

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: np.ndarray) -> "Essays":
        arrays = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays, groups={name: x[rows] for name, x in self.groups.items()})

    def grades_of(self, column: int) -> Grades:
        return self.grades[column] if self.grades else ()

    def with_prompt(self, prompt: str) -> "Essays":
        return replace(self, prompts=np.full(len(self), plain_label(prompt), object))

    def left_out(self, masks: dict[str, np.ndarray]) -> dict[str, LeftOut]:
        """Says which rows will not be used, and why, and returns that for the report."""
        account = {
            reason: LeftOut(count=int(mask.sum()), first=Path(self.wheres[mask][0]).name)
            for reason, mask in masks.items()
            if mask.any()
        }
        for reason, rows in account.items():
            say(f"left out {rows['count']:,} rows that {reason}; the first is {rows['first']}")
        return account

    def distinct(self) -> np.ndarray:
        """One row for each essay, however many copies of it there are."""
        return np.sort(np.unique(self.digests(), return_index=True)[1])

    def digests(self) -> UInt64[np.ndarray, " essays"]:
        """Equal for essays that differ only in spacing or letter case."""
        plain = ("".join(text.casefold().split()).encode(errors="replace") for text in self.texts)
        return np.frombuffer(b"".join(hashlib.sha256(x).digest()[:8] for x in plain), "<u8")


def read_essays(
    path: Path,
    columns: EssayColumns,
    known: ScoredColumns | None = None,
    grades: Sequence[Grades] = (),
) -> tuple[Table, Essays, ScoredColumns]:
    """A table, its essays, and the columns used. `known` and `grades` are an earlier file's.
    Scores are read only if `columns` is a `ScoredColumns`."""
    known = known or ScoredColumns()
    scored = columns if isinstance(columns, ScoredColumns) else None
    texts = [columns.text_column] if columns.text_column else [known.text_column, *_TEXT]
    needs = [[name for name in texts if name]]
    if scored:
        usual = [*known.score_column[:1], *_SCORE, *_OTHER_SCORE]
        needs += [[name] for name in scored.score_column] or [usual]
    table = load_table(path, needs, read=read_utf8_or_windows)
    if not table.rows:
        raise UserError(f"{path}: has no rows under its header")

    text = columns.text_column or _usual(table, known.text_column, _TEXT, "--text-column")
    prompt = columns.prompt_column
    if prompt is None and known.prompt_column != "":
        prompt = next((n for n in (known.prompt_column, *_PROMPT) if n and table.has(n)), None)
    prompts = table.column(prompt) if prompt else [ONLY_PROMPT] * len(table.rows)
    essays = Essays.of(table.column(text), prompts, table.wheres)
    ranges = columns.score_range
    used = ScoredColumns(text_column=text, prompt_column=prompt or "", score_range=ranges)
    if not scored:
        return table, essays, used

    first, *others = known.score_column or [None]
    names = scored.score_column or (_usual_score(table, first, scored.grades), *others)
    rater_names = scored.rater_column or _usual_raters(table, names[0], known.rater_column)
    if len(rater_names) % 2 or len(rater_names) > 2 * len(names):
        raise UserError("give two --rater-column names for each --score-column, in their order")
    found = list(grades)
    for index, name in list(enumerate(names))[len(found) :]:
        found.append(grades_in(table, [name, *rater_names[2 * index :][:2]], scored.grades))  # type: ignore[list-item]
    if scored.grades and tuple(scored.grades) not in found:
        cells = ", ".join(list(dict.fromkeys(table.column(names[0])))[:6])  # type: ignore[arg-type]
        raise UserError(f"{path}: no cell is one of --grades; {names[0]} holds {cells[:80]}")
    scores = np.stack([read_scores(table, *pair) for pair in zip(names, found, strict=False)], 1)  # type: ignore[arg-type]
    raters = np.full((*scores.shape, 2), np.nan)
    for index, name in enumerate(rater_names):
        raters[:, index // 2, index % 2] = read_scores(table, name, found[index // 2])
    groups = {
        name: np.array([plain_label(cell) or "(blank)" for cell in table.column(name)], object)
        for name in scored.group_column or filter(table.has, known.group_column)
    }
    for name, values in groups.items():
        if len(set(values)) > MAX_GROUPS:
            raise UserError(f"{name} has over {MAX_GROUPS} subgroups; name another --group-column")
    used = replace(used, score_column=names, rater_column=rater_names, group_column=tuple(groups))  # type: ignore[arg-type]
    return table, replace(essays, scores=scores, raters=raters, groups=groups, grades=found), used


def source_texts(table: Table, columns: Sequence[str] | None) -> list[str]:
    """The different texts that writers were given: prompts and reading passages."""
    names = filter(table.has, _SOURCE) if columns is None else columns
    return sorted({cell for name in names for cell in table.column(name)})


def _usual(table: Table, known: str | None, names: Sequence[str], flag: str) -> str:
    if known and table.has(known):
        return known
    if len(found := [name for name in names if table.has(name)]) > 1:
        raise UserError(f"{table.path}: has both {found[0]} and {found[1]}; choose with {flag}")
    return found[0]


def _usual_score(table: Table, known: str | None, grades: Sequence[str] | None) -> str:
    if any(name and table.has(name) for name in (known, *_SCORE)):
        return _usual(table, known, _SCORE, "--score-column")
    name = next(filter(table.has, _OTHER_SCORE))
    if name == "grade" and not grades_in(table, [name], grades):
        raise UserError(
            f"{table.path}: grade may be the score or the school year; name the score's column "
            "with --score-column"
        )
    return name


def _usual_raters(table: Table, score: str | None, known: tuple[str, ...]) -> tuple[str, ...]:
    """The usual names belong to the overall score, and not to a trait."""
    overall = column_key(score or "") in map(column_key, _SCORE + _OTHER_SCORE)
    choices = [known, *(_RATERS if overall else ())]
    return next((names for names in choices if names and all(map(table.has, names))), ())
