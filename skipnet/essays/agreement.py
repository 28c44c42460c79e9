"""Measures of agreement between two sets of scores. One that is undefined is None."""

from collections.abc import Sequence

import numpy as np

from runkit.storage.rundir import Record

FEWEST_FOR_QWK = 5


def qwk(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Quadratic weighted kappa over the last axis: 1 - E(a - b)^2 / E(a - b')^2, where b' is
    independent of a.

    It works on the scores themselves, so a level that never occurs still counts in the distances.
    Where both give one and the same score throughout, it is 1.
    """
    observed = np.square(first - second).mean(-1)
    by_chance = first.var(-1) + second.var(-1) + np.square(first.mean(-1) - second.mean(-1))
    return 1 - observed / np.maximum(by_chance, 1e-12)


def pools(rubrics: Sequence[int | None], sizes: Sequence[int]) -> list[tuple[list[int], float]]:
    """The terms of a mean over prompts: the prompts in each, and its weight.

    One essay's QWK is 0 or 1 however good the scorer, so prompts with only a few are pooled by
    rubric, and a pool that is still small counts for less.
    """
    terms: dict[tuple, list[int]] = {}
    for index, (rubric, size) in enumerate(zip(rubrics, sizes, strict=True)):
        pooled = size < FEWEST_FOR_QWK and rubric is not None
        terms.setdefault((pooled, rubric if pooled else index), []).append(index)
    return [(term, min(1, sum(sizes[i] for i in term) / FEWEST_FOR_QWK)) for term in terms.values()]


def pearson(first: np.ndarray, second: np.ndarray) -> float | None:
    if len(first) < 2 or not np.ptp(first) or not np.ptp(second):
        return None
    return float(np.corrcoef(first, second)[0, 1])


def agreement(human: np.ndarray, other: np.ndarray, step: float) -> Record:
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
