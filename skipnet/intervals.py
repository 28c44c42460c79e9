"""Confidence intervals by the bootstrap. scipy.stats takes longer to import than this takes to
run, and its bootstrap refuses a sample of one, which a rare prompt or subgroup can be."""

from collections.abc import Callable
from typing import Any

import numpy as np

BOOTSTRAP_SAMPLES = 2000


def resampled(statistic: Callable[..., Any], *paired: np.ndarray, seed: int = 0) -> np.ndarray:
    """`statistic` of the arrays, over many draws of their rows."""
    rng, count = np.random.default_rng(seed), len(paired[0])
    draws = (rng.integers(count, size=count) for _ in range(BOOTSTRAP_SAMPLES))
    return np.array([statistic(*(x[rows] for x in paired)) for rows in draws])


def interval(samples: np.ndarray) -> list[float]:
    """The middle 95%."""
    return np.percentile(samples, [2.5, 97.5]).tolist()


def paired_interval(
    score: Callable[[np.ndarray], float], first: np.ndarray, second: np.ndarray
) -> list[float]:
    """For the first score less the second, on the same examples."""
    return interval(resampled(lambda a, b: score(a) - score(b), first, second))
