"""Each essay's scores, from the head of each of its scales."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from skipnet.essays.data.scales import Scale
from skipnet.essays.heads.dense import DenseHead
from skipnet.essays.heads.intervals import Intervals
from skipnet.essays.heads.ridge import RidgeHead
from skipnet.essays.model.examples import Examples

type Head = RidgeHead | DenseHead
type Table = Float[np.ndarray, "essays columns"]
"""NaN where an essay's prompt has no such column, or the figure is not known."""


class Marker(NamedTuple):
    """What scores one scale."""

    scale: Scale
    head: Head
    place: int | None
    """Of the scale in the head and the intervals. None for a prompt that is only ranked."""
    intervals: Intervals | None = None


class Marks(NamedTuple):
    estimates: Table
    """Before rounding."""
    provisional: Table
    low: Table
    high: Table
    uncertainty: Table


class Scores(NamedTuple):
    marks: Marks
    reasons: np.ndarray
    scales: list[Scale]
    """The run's own, and then those of the prompts that it has not seen."""
    words: np.ndarray

    @property
    def provisional(self) -> Table:
        return self.marks.provisional

    @property
    def flags(self) -> dict[str, int]:
        return dict(Counter(filter(None, self.reasons.tolist())))

    def reviewing(self, share: float) -> "Scores":
        """With the least certain essays flagged too, until that share of all of them is."""
        chosen = review_order(self.marks.uncertainty[:, 0], self.reasons != "")
        reasons = self.reasons.astype(object)
        chosen = chosen[: round(share * len(chosen))]
        reasons[chosen[reasons[chosen] == ""]] = "uncertain"
        return self._replace(reasons=reasons)


def review_order(uncertainty: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """The flagged essays, then those with no interval, and then the least certain first."""
    return np.lexsort([-np.nan_to_num(uncertainty, nan=np.inf), ~flagged])


def markers_of(head: Head, scales: Sequence[Scale], intervals: Intervals | None) -> list[Marker]:
    return [Marker(scale, head, place, intervals) for place, scale in enumerate(scales)]


def estimates_of(markers: Sequence[Marker], examples: Examples) -> Table:
    """An essay with no words gets the lowest score."""
    columns = 1 + max(marker.scale.column for marker in markers)
    estimates = np.full((len(examples.essays), columns), np.nan)
    blank = examples.lexical.lengths == 0
    for scale, head, place, _ in markers:
        if len(rows := np.flatnonzero(examples.essays.prompts == scale.prompt)):
            own = head.estimate(examples.take(rows), place, scale)
            estimates[rows, scale.column] = np.where(blank[rows], scale.low, own)
    return estimates


def marks_of(markers: Sequence[Marker], estimates: Table, prompts: np.ndarray) -> Marks:
    found = np.full((4, *estimates.shape), np.nan)
    for scale, _, place, intervals in markers:
        rows, column = np.flatnonzero(prompts == scale.prompt), scale.column
        found[0, rows, column] = scale.nearest(estimates[rows, column])
        if intervals and place is not None:
            found[1:, rows, column] = intervals.confidence(estimates[rows, column], place, scale)
    return Marks(estimates, *found)
