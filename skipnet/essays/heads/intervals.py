"""How far people's scores fall from a head's estimates, on essays that it was not fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale, rows_to_learn_from

COVERAGE = 0.9
CELLS_AT_ONCE = 1_000_000


class Confidence(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    uncertainty: np.ndarray
    """The score's expected squared error, as a share of the variance of people's scores."""


@dataclass(frozen=True)
class Intervals:
    """Split conformal intervals, round a straight line from the estimate to the human score."""

    intercepts: Float[np.ndarray, " scales"]
    slopes: Float[np.ndarray, " scales"]
    radii: Float[np.ndarray, " scales"]
    errors: Float[np.ndarray, " scales"]
    """The root mean square distance from the line."""
    spreads: Float[np.ndarray, " scales"]
    """Of people's scores."""

    @classmethod
    def fit(
        cls, essays: Essays, estimates: Float[np.ndarray, "essays columns"], scales: Sequence[Scale]
    ) -> "Intervals":
        """A rare prompt takes its rubric's essays."""
        fits = [
            _fit(essays.scores[rows, scale.column], estimates[rows, scale.column], scale)
            for scale, rows in zip(scales, rows_to_learn_from(essays, scales), strict=True)
        ]
        return cls(*np.transpose(fits))

    def confidence(self, estimates: np.ndarray, index: int, scale: Scale) -> Confidence:
        """The interval holds the levels within the radius, and always the score that is given."""
        parts = np.array_split(estimates, 1 + len(estimates) * len(scale.levels) // CELLS_AT_ONCE)
        return Confidence(*np.hstack([self._confidence(part, index, scale) for part in parts]))

    def _confidence(self, estimates: np.ndarray, index: int, scale: Scale) -> Confidence:
        levels, given = scale.levels, scale.nearest(estimates)[:, None]
        centres = _centres(self.intercepts[index] + self.slopes[index] * estimates, scale)[:, None]
        likely = np.where(abs(levels - centres) <= self.radii[index] + 1e-9, levels, given)
        # A normal distribution round the centre, whose tails fall on the ends of the scale.
        below = ndtr(((levels[1:] + levels[:-1]) / 2 - centres) / self.errors[index])
        chances = np.diff(below, prepend=0, append=1)
        expected = (chances * np.square((levels - given) / self.spreads[index])).sum(1)
        ends = np.hstack([likely, given])
        return Confidence(ends.min(1), ends.max(1), expected)


def _fit(human: np.ndarray, estimates: np.ndarray, scale: Scale) -> tuple[float, ...]:
    width, rank = scale.high - scale.low or scale.step, math.ceil(COVERAGE * (len(human) + 1))
    if rank > len(human):  # So few essays can vouch only for the whole scale.
        return 0, 1, width, width / 4, width / 4
    slope = np.clip(np.cov(human, estimates, ddof=0)[0, 1] / (estimates.var() + 1e-12), 0, 1.5)
    intercept = human.mean() - slope * estimates.mean()
    gaps = np.sort(abs(human - _centres(intercept + slope * estimates, scale)))
    error = np.sqrt(np.square(gaps).mean()) + 1e-9
    return intercept, slope, gaps[rank - 1], error, human.std() or scale.step


def _centres(lines: np.ndarray, scale: Scale) -> np.ndarray:
    return lines.clip(scale.low, scale.high)
