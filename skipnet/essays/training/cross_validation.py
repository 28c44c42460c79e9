"""For a few hundred essays: every one trains the scorer, and every one also tests a copy of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from skipnet.essays.agreement import mean_qwk
from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale, rubric_rows
from skipnet.essays.data.splits import fold_numbers
from skipnet.essays.heads.intervals import Intervals
from skipnet.essays.heads.marking import Marks, Table, estimates_of, markers_of, marks_of
from skipnet.essays.heads.ridge import RidgeHead, fit_ridge, rarity_in
from skipnet.essays.model.examples import Examples
from skipnet.essays.results import CurvePoint
from skipnet.essays.training.budget import sample

BELOW_ESSAYS = 1000
CURVE_SHARES, CURVE_SEED = (0.25, 0.5), 5


def suits(essays: Essays, scales: Sequence[Scale], seed: int) -> bool:
    """With any two folds held out, each rubric must still have two to train on."""
    folds, rubrics = fold_numbers(essays, seed), rubric_rows(essays, scales).values()
    few = len(np.unique(np.concatenate(list(rubrics)))) < BELOW_ESSAYS
    return few and all(len(set(folds[rows])) >= 4 for rows in rubrics)


@dataclass(frozen=True)
class CrossValidation:
    examples: Examples
    scales: list[Scale]
    folds: np.ndarray

    def head(self, rows: np.ndarray) -> RidgeHead:
        """The mean of one head for each fold in `rows`, which validates while the others train."""
        examples, folds = self.examples.take(rows), self.folds[rows]
        rarity, heads = rarity_in(examples), []
        for fold in np.unique(folds):
            train, check = (
                examples.take(*np.where(folds != fold)),
                examples.take(*np.where(folds == fold)),
            )
            heads.append(fit_ridge(train, check, self.scales, rarity))
        means = {key: np.mean([vars(head)[key] for head in heads], 0) for key in vars(heads[0])}
        return replace(heads[0], **means)

    def held_out(self, fitted: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """For each essay, what `fitted(training rows, held-out rows)` gives for its fold."""
        parts = [np.flatnonzero(self.folds == fold) for fold in np.unique(self.folds)]
        everything = np.arange(len(self.folds))
        found = [fitted(np.setdiff1d(everything, held), held) for held in parts]
        return np.concatenate(found)[np.argsort(np.concatenate(parts))]

    @cached_property
    def estimates(self) -> Table:
        return self._estimates_with(1)

    def marks(self) -> Marks:
        """A fold's intervals are calibrated on the other folds."""
        essays = self.examples.essays

        def of_fold(others: np.ndarray, held: np.ndarray) -> np.ndarray:
            intervals = Intervals.fit(essays.take(others), self.estimates[others], self.scales)
            markers = markers_of(None, self.scales, intervals)  # type: ignore[arg-type]
            return np.stack(marks_of(markers, self.estimates[held], essays.prompts[held]), 1)

        return Marks(*self.held_out(of_fold).swapaxes(0, 1))

    def learning_curve(self) -> list[CurvePoint]:
        """Agreement, had there been fewer essays to train on."""
        essays, points = self.examples.essays, {}
        for share in (*CURVE_SHARES, 1):
            count = len(self._some(np.flatnonzero(self.folds), share))
            estimates = self.estimates if share == 1 else self._estimates_with(share)
            points[count] = mean_qwk(essays, estimates, self.scales)[0]
        return [CurvePoint(essays=count, qwk=qwk) for count, qwk in points.items()]

    def _estimates_with(self, share: float) -> Table:
        def of_fold(others: np.ndarray, held: np.ndarray) -> Table:
            head = self.head(self._some(others, share))
            return estimates_of(markers_of(head, self.scales, None), self.examples.take(held))

        return self.held_out(of_fold)

    def _some(self, rows: np.ndarray, share: float) -> np.ndarray:
        return sample(self.examples.essays, rows, self.scales, share, CURVE_SEED)
