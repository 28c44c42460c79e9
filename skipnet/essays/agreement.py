"""Measures of agreement between two sets of scores. One that is undefined is None."""

from collections.abc import Sequence

import numpy as np

from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale
from skipnet.essays.results import Agreement

FEWEST_FOR_QWK = 5


def qwk(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Quadratic weighted kappa: 1 - E(a - b)^2 / E(a - b')^2, where b' is independent of a.

    Args:
        first: One rater's scores, along the last axis. A level that never occurs still counts.
        second: The other rater's scores of the same essays.

    Returns:
        0 for chance, and 1 for full agreement, even if that is on a single score throughout.
    """
    observed = np.square(first - second).mean(-1)
    by_chance = first.var(-1) + second.var(-1) + np.square(first.mean(-1) - second.mean(-1))
    return 1 - observed / np.maximum(by_chance, 1e-12)


def pools(rubrics: Sequence[int | None], sizes: Sequence[int]) -> tuple[list, list[float]]:
    """The terms of a mean over prompts: the prompts in each, and their weights.

    One essay's QWK is 0 or 1 however good the scorer, so prompts with only a few are pooled by
    rubric, and a pool that is still small counts for less.
    """
    terms: dict[tuple, list[int]] = {}
    for index, (rubric, size) in enumerate(zip(rubrics, sizes, strict=True)):
        pooled = size < FEWEST_FOR_QWK and rubric is not None
        terms.setdefault((pooled, rubric if pooled else index), []).append(index)
    members = list(terms.values())
    return members, [min(1, sum(sizes[i] for i in term) / FEWEST_FOR_QWK) for term in members]


def mean_qwk(essays: Essays, estimates: np.ndarray, scales: Sequence[Scale]) -> list[float]:
    """Over every scale, after rounding the estimates and before."""
    rubrics, scores = [], []
    for scale in scales:
        if len(rows := scale.scored(essays)):
            human, own = essays.scores[rows, scale.column], estimates[rows, scale.column]
            scores.append(np.stack([human, scale.nearest(own), own.clip(scale.low, scale.high)]))
            rubrics.append(scale.rubric)
    terms, weights = pools(rubrics, [x.shape[1] for x in scores])
    kappas = [qwk(x[0], x[1:]) for x in (np.hstack([scores[i] for i in t]) for t in terms)]
    return np.average(kappas, axis=0, weights=weights).tolist()


def pearson(first: np.ndarray, second: np.ndarray) -> float | None:
    if len(first) < 2 or not np.ptp(first) or not np.ptp(second):
        return None
    return float(np.corrcoef(first, second)[0, 1])


def agreement(human: np.ndarray, other: np.ndarray, step: float) -> Agreement:
    """`adjacent` includes exact agreement. `smd` is in the human scores' standard deviations."""
    gaps = np.abs(other - human) / step
    return {
        "essays": len(human),
        "qwk": float(qwk(human, other)),
        "exact": float(np.mean(gaps < 0.01)),
        "adjacent": float(np.mean(gaps < 1.01)),
        "pearson": pearson(human, other),
        "smd": float(np.mean(other - human) / human.std(ddof=1)) if np.ptp(human) else None,
    }
