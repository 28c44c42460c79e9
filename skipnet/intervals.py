"""Confidence intervals by the bootstrap."""

from collections.abc import Callable

import numpy as np

BOOTSTRAP_SAMPLES = 2000


def paired_interval(
    score: Callable[[np.ndarray], float], first: np.ndarray, second: np.ndarray
) -> tuple[float, float]:
    """A 95% bootstrap interval for the first score less the second, on the same examples."""
    rng = np.random.default_rng(0)
    samples = (rng.integers(len(first), size=len(first)) for _ in range(BOOTSTRAP_SAMPLES))
    gaps = [score(first[rows]) - score(second[rows]) for rows in samples]
    low, high = np.percentile(gaps, [2.5, 97.5])
    return float(low), float(high)
