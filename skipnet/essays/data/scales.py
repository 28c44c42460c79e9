"""The scores that one column can take for one prompt, and which prompts share a rubric."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runkit.errors import UserError
from skipnet.essays.data.grades import Grades, rank_of
from skipnet.essays.data.reading import Essays
from skipnet.tables import plain_label

MAX_LEVELS = 1001
MAX_SCALES = 1000
FEWEST_ESSAYS = 5
"""On a rubric."""
RARE_BELOW = 20
"""A prompt with fewer essays than this says too little to be learned from on its own."""
SAME_RUBRIC_CHANCE, OWN_ENDS_FROM = 1e-4, 30
ANY_PROMPT, GENERAL_FROM = "", 5
_RESOLUTION = 10**4
_NUMBER = r"-?\d+(?:\.\d+)?"
_RANGE = re.compile(rf"(?:(.+)=)?([^:=]+):([^:=]+)(?::({_NUMBER}))?")

type Range = tuple[float, float, float | None]
"""The lowest score, the highest, and the step."""
type Ranges = dict[str | None, Range]
"""By prompt. None stands for every other prompt."""


class Scale(NamedTuple):
    prompt: str
    column: int
    low: float
    high: float
    step: float
    rubric: int | None = None
    """The same number for prompts that are marked on the same scale."""

    @property
    def levels(self) -> np.ndarray:
        count = round((self.high - self.low) / self.step) + 1
        return (self.low + self.step * np.arange(count)).round(4)

    def nearest(self, estimates: np.ndarray) -> np.ndarray:
        levels = self.levels
        return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, estimates)]

    def holds(self, scores: np.ndarray) -> np.ndarray:
        steps = np.round((scores.clip(self.low, self.high) - self.low) / self.step)
        return abs(self.low + steps * self.step - scores) <= 1e-3

    def share(self, scores: np.ndarray) -> np.ndarray:
        """From 0 at the lowest score to 1 at the highest."""
        return (scores - self.low) / (self.high - self.low or 1)

    def score_at(self, shares: np.ndarray) -> np.ndarray:
        return self.low + shares * (self.high - self.low)

    def scored(self, essays: Essays) -> np.ndarray:
        """The rows that have a score on this scale."""
        rows = np.flatnonzero(essays.prompts == self.prompt)
        return rows[~np.isnan(essays.scores[rows, self.column])]


def rubric_rows(essays: Essays, scales: Sequence[Scale]) -> dict[int | None, np.ndarray]:
    """The rows that have a score on each rubric, whatever their prompt."""
    found: dict[int | None, list[np.ndarray]] = {}
    for scale in scales:
        found.setdefault(scale.rubric, []).append(scale.scored(essays))
    return {rubric: np.concatenate(rows) for rubric, rows in found.items()}


def rows_to_learn_from(
    essays: Essays, scales: Sequence[Scale], fewest: int = RARE_BELOW
) -> list[np.ndarray]:
    """For each scale its own rows, or if they are under `fewest`, those of its whole rubric."""
    pooled = rubric_rows(essays, scales)
    return [
        rows if len(rows := scale.scored(essays)) >= fewest else pooled[scale.rubric]
        for scale in scales
    ]


def general_scales(scales: Sequence[Scale]) -> list[Scale]:
    """One for `ANY_PROMPT` on each rubric that has enough prompts to carry over to a new one."""
    rubrics: dict[int | None, list[Scale]] = {}
    for scale in scales:
        rubrics.setdefault(scale.rubric, []).append(scale)
    general = []
    for rubric, members in rubrics.items():
        if len(members) >= GENERAL_FROM:
            whole = _spanning(np.concatenate([scale.levels for scale in members]), None)
            general.append(whole._replace(column=members[0].column, rubric=rubric))
    return general


def general_for(scales: Sequence[Scale], declared: Scale | None) -> list[int]:
    """The places of the general scales that score a new prompt: in each column the one with the
    declared ends, or else that of the column's only rubric. None if the first column has none."""

    def fits(scale: Scale) -> bool:
        if declared and scale.column == 0:
            return (scale.low, scale.high) == (declared.low, declared.high)
        return all(s.rubric == scale.rubric for s in scales if s.column == scale.column)

    found = {s.column: n for n, s in enumerate(scales) if s.prompt == ANY_PROMPT and fits(s)}
    return list(found.values()) if 0 in found else []


def parse_ranges(texts: Sequence[str], grades: Grades = ()) -> Ranges:
    """Reads --score-range."""

    def score(end: str) -> float | None:
        if grades:
            return rank_of(end, grades)
        return float(end) if re.fullmatch(_NUMBER, end) else None

    ranges: Ranges = {}
    for text in [texts] if isinstance(texts, str) else texts:
        prompt, *ends, step = m.groups() if (m := _RANGE.fullmatch(text)) else (None, "", "", None)
        low, high = map(score, ends)  # type: ignore[arg-type]
        if low is None or high is None or low >= high or float(step or 1) <= 0:
            examples = f"{grades[0]}:{grades[-1]}" if grades else "0:4, 1:5:0.5 or 7=0:30"
            raise UserError(f"--score-range {text}: give LOW:HIGH, such as {examples}")
        ranges[prompt and plain_label(prompt)] = low, high, float(step) if step else None
    return ranges


def declared_scale(ranges: Ranges, prompt: str) -> Scale | None:
    if not (given := ranges.get(prompt) or ranges.get(None)):
        return None
    return _checked(Scale(prompt, 0, *given[:2], given[2] or 1))


def scales_of(essays: Essays, names: Sequence[str], ranges: Ranges) -> list[Scale]:
    """The scale of each prompt in each column, unless its rubric has under `FEWEST_ESSAYS`.
    `ranges` apply to the first column, since traits have scales of their own."""
    prompts = sorted_prompts(essays.prompts)
    if len(prompts) * len(names) > MAX_SCALES:
        raise UserError(
            f"{len(prompts):,} prompts in {len(names)} score columns are past the limit of "
            f'{MAX_SCALES:,} scales; check --prompt-column, or give "" for none'
        )
    scales: list[Scale] = []
    digests = essays.digests()
    for column, name in enumerate(names):
        if np.isnan(essays.scores[:, column]).all():
            raise UserError(f"the column {name} holds no scores; name another --score-column")
        rubrics = _rubrics(essays, prompts, column, {} if column else ranges)
        counts = [len(set(digests[rubric.rows])) for rubric in rubrics]
        if max(counts) < FEWEST_ESSAYS:
            raise UserError(
                f"{essays.wheres[rubrics[np.argmax(counts)].rows[0]]}: the scale of {name} has "
                f"{max(counts)} different essays, and needs {FEWEST_ESSAYS}; add more"
            )
        found: dict[str, Scale] = {}
        for rubric, count in zip(rubrics, counts, strict=True):
            if count >= FEWEST_ESSAYS:
                number = len(scales) + len(found)
                found |= {s.prompt: s for s in rubric.scales(essays, column, name, number)}
        scales += [found[prompt] for prompt in prompts if prompt in found]
    return scales


def sorted_prompts(prompts: np.ndarray) -> list[str]:
    """Prompt 2 comes before prompt 10."""
    return sorted(set(prompts), key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(12), name))


@dataclass
class _Rubric:
    declared: Range | None
    members: dict[str, np.ndarray]
    """Each prompt's rows."""

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate(list(self.members.values()))

    def scales(self, essays: Essays, column: int, name: str, number: int) -> list[Scale]:
        """A prompt with many essays keeps its own ends, in case its rubric only looks the same."""
        whole = _scale_of(essays.take(self.rows), column, name, self.declared)
        scales = []
        for prompt, rows in self.members.items():
            is_clear = not self.declared and len(rows) >= OWN_ENDS_FROM
            own = _spanning(essays.scores[rows, column], None) if is_clear else whole
            scales.append(Scale(prompt, column, own.low, own.high, own.step, number))
        return scales


def _rubrics(essays: Essays, prompts: list[str], column: int, ranges: Ranges) -> list[_Rubric]:
    """Prompts with the same declared range share one. Each other joins the one that fits best."""
    scores = essays.scores[:, column]
    members = {p: rows for p in prompts if len(rows := Scale(p, column, 0, 0, 1).scored(essays))}
    declared = {prompt: ranges.get(prompt) or ranges.get(None) for prompt in members}
    rubrics: list[_Rubric] = []
    for prompt in sorted(members, key=lambda p: (not declared[p], -len(members[p]))):
        if given := declared[prompt]:
            chances = [float(rubric.declared == given) for rubric in rubrics]
        else:
            own = scores[members[prompt]]
            chances = [_chance_of_sharing(own, scores[r.rows], r.declared) for r in rubrics]
        if max(chances, default=0) >= SAME_RUBRIC_CHANCE:
            rubrics[np.argmax(chances)].members[prompt] = members[prompt]
        else:
            rubrics.append(_Rubric(given, {prompt: members[prompt]}))
    return rubrics


def _chance_of_sharing(own: np.ndarray, theirs: np.ndarray, declared: Range | None) -> float:
    """That two samples of one rubric's scores would each miss the levels that they miss."""
    mine, other, both = _spanning(own, None), _spanning(theirs, declared), np.append(own, theirs)
    if declared and not other.holds(own).all():
        return 0
    if len(own) < RARE_BELOW // 2:
        # So few scores do not show their step.
        mine = mine._replace(step=_spanning(both, None).step)
    gap = max(mine.low - other.high, other.low - mine.high)
    if len(theirs) >= RARE_BELOW and gap > (other.high - other.low) / 2:
        return 0
    chance = mine.holds(both).mean() ** len(own) * other.holds(both).mean() ** len(theirs)
    # A few essays, however unusual, are better placed on a rubric that holds them than on none.
    rescued = len(own) < RARE_BELOW // 2 and other.holds(own).all()
    return float(chance + SAME_RUBRIC_CHANCE * rescued)


def _spanning(scores: np.ndarray, declared: Range | None) -> Scale:
    low, high, step = declared or (scores.min(), scores.max(), None)
    units = np.round((np.append(scores, high) - low) * _RESOLUTION).astype(np.int64)
    step = step or np.gcd.reduce(units) / _RESOLUTION or 1
    return Scale(ANY_PROMPT, 0, float(low), float(high), float(step))


def _scale_of(essays: Essays, column: int, name: str, declared: Range | None) -> Scale:
    scores = essays.scores[:, column]
    scale = _checked(_spanning(scores, declared)._replace(prompt=essays.prompts[0]))
    if len(off := np.flatnonzero(~scale.holds(scores))):
        found = essays.grades_of(column)
        shown = [found[round(x)] if found else f"{x:g}" for x in (scores[off[0]], *scale[2:4])]
        raise UserError(
            f"{essays.wheres[off[0]]}: {name} is {shown[0]}, which is not on the scale "
            f"{shown[1]}:{shown[2]}:{scale.step:g}; correct it or --score-range"
        )
    if not declared and not essays.grades_of(column):
        _refuse_strays(essays, scores, name)
    return scale


def _refuse_strays(essays: Essays, scores: np.ndarray, name: str) -> None:
    """A code such as 99 for absent, or a slip such as 44, would pass for the top of the scale."""
    if len(levels := np.unique(scores)) < 4:
        return
    for end, neighbour, other_end in (levels[[-1, -2, 0]], levels[[0, 1, -1]]):
        if abs(end - neighbour) > 2 * abs(neighbour - other_end):
            raise UserError(
                f"{essays.wheres[np.argmax(scores == end)]}: {name} is {end:g}, far from the other "
                "scores; correct it, leave it empty, or confirm it with --score-range"
            )


def _checked(scale: Scale) -> Scale:
    if (scale.high - scale.low) / scale.step >= MAX_LEVELS:
        raise UserError(
            f"prompt {scale.prompt[:40]!r}: {scale.low:g} to {scale.high:g} in steps of "
            f"{scale.step:g} is past the limit of {MAX_LEVELS:,} levels; round the scores"
        )
    return scale
