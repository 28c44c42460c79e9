"""The scores that one column can take for one prompt."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runkit.errors import UserError
from skipnet.essays.data.reading import Essays
from skipnet.tables import plain_label

MAX_LEVELS = 1001
MAX_SCALES = 1000
FEWEST_ESSAYS = 5
_RESOLUTION = 10**4
_RANGE = re.compile(r"(?:(.+)=)?{0}:{0}(?::{0})?".format(r"(-?\d+(?:\.\d+)?)"))

type Ranges = dict[str | None, tuple[float, float, float | None]]
"""Lowest score, highest and step, by prompt. None stands for every other prompt."""


class Scale(NamedTuple):
    prompt: str
    column: int
    low: float
    high: float
    step: float

    @property
    def levels(self) -> np.ndarray:
        count = round((self.high - self.low) / self.step) + 1
        return (self.low + self.step * np.arange(count)).round(4)

    def nearest(self, estimates: np.ndarray) -> np.ndarray:
        levels = self.levels
        return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, estimates)]

    def share(self, scores: np.ndarray) -> np.ndarray:
        """From 0 at the lowest score to 1 at the highest."""
        return (scores - self.low) / (self.high - self.low or 1)

    def score_at(self, shares: np.ndarray) -> np.ndarray:
        return self.low + shares * (self.high - self.low)

    def scored(self, essays: Essays) -> np.ndarray:
        """The rows that have a score on this scale."""
        rows = np.flatnonzero(essays.prompts == self.prompt)
        return rows[~np.isnan(essays.scores[rows, self.column])]


def parse_ranges(texts: Sequence[str]) -> Ranges:
    ranges: Ranges = {}
    for text in [texts] if isinstance(texts, str) else texts:
        match = _RANGE.fullmatch(text)
        if not match or float(match[2]) >= float(match[3]) or float(match[4] or 1) <= 0:
            raise UserError(f"--score-range {text}: give LOW:HIGH, such as 0:4, 1:5:0.5 or 7=0:30")
        prompt, low, high, step = match.groups()
        ranges[prompt and plain_label(prompt)] = float(low), float(high), step and float(step)  # type: ignore[assignment]
    return ranges


def declared_scale(ranges: Ranges, prompt: str) -> Scale | None:
    if not (given := ranges.get(prompt) or ranges.get(None)):
        return None
    return _checked(Scale(prompt, 0, *given[:2], given[2] or 1))


def scales_of(essays: Essays, names: Sequence[str], ranges: Ranges) -> list[Scale]:
    """`ranges` apply to the first column, since traits have scales of their own."""
    prompts = sorted_prompts(essays.prompts)
    if len(prompts) * len(names) > MAX_SCALES:
        raise UserError(
            f"{len(prompts):,} prompts in {len(names)} score columns are past the limit of "
            f'{MAX_SCALES:,} scales; check --prompt-column, or give "" for none'
        )
    scales = []
    for column, name in enumerate(names):
        if np.isnan(essays.scores[:, column]).all():
            raise UserError(f"the column {name} holds no scores; name another --score-column")
        for prompt in prompts:
            if len(rows := Scale(prompt, column, 0, 0, 1).scored(essays)):
                scales.append(_scale_of(essays.take(rows), column, name, {} if column else ranges))
    return scales


def sorted_prompts(prompts: np.ndarray) -> list[str]:
    """Prompt 2 comes before prompt 10."""
    return sorted(set(prompts), key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(12), name))


def _scale_of(essays: Essays, column: int, name: str, ranges: Ranges) -> Scale:
    prompt, scores = essays.prompts[0], essays.scores[:, column]
    if (count := len(set(essays.digests()))) < FEWEST_ESSAYS:
        raise UserError(
            f"{essays.wheres[0]}: prompt {prompt[:40]!r} has {count} different essays with {name}, "
            f'and needs {FEWEST_ESSAYS}; add more, remove them, or give --prompt-column ""'
        )
    low, high, step = ranges.get(prompt) or ranges.get(None) or (scores.min(), scores.max(), None)
    units = np.round((np.append(scores, high) - low) * _RESOLUTION).astype(np.int64)
    step = step or np.gcd.reduce(units) / _RESOLUTION or 1
    scale = _checked(Scale(prompt, column, float(low), float(high), float(step)))
    if len(off := np.flatnonzero(abs(scale.nearest(scores) - scores) > 1e-3)):
        raise UserError(
            f"{essays.wheres[off[0]]}: {name} is {scores[off[0]]:g}, which is not on the scale "
            f"{low:g}:{high:g}:{step:g}; correct it or --score-range"
        )
    _refuse_strays(essays, scores, name, declared=bool(ranges.get(prompt) or ranges.get(None)))
    return scale


def _refuse_strays(essays: Essays, scores: np.ndarray, name: str, declared: bool) -> None:
    """A code such as 99 for absent, or a slip such as 44, would pass for the top of the scale."""
    levels = np.unique(scores)
    if declared or len(levels) < 4:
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
