"""An endless run of shuffled epochs, which can be entered at any point.

A stored run resumes in this order, so Grain's shuffle cannot take its place.
"""

import functools

import numpy as np


def shuffled(items: int, seed: int, place: int) -> int:
    """Which of the items comes at this place."""
    epoch, index = divmod(place, items)
    return _order(items, seed, epoch)[index]


@functools.lru_cache(4)
def _order(items: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(items)
