"""A run is handed on, so it stores no word or phrase that only a few essays use."""

from collections.abc import Iterable

import numpy as np

FEWEST_WRITERS = 5
FEWEST_HASHED_WORDS = 10
"""A shorter essay could be guessed from its hash."""


def widely_used(keys: Iterable[np.ndarray], fewest: int = FEWEST_WRITERS) -> np.ndarray:
    """The keys, sorted, that occur in at least `fewest` of the essays."""
    found, essays = np.unique(np.concatenate([np.unique(own) for own in keys]), return_counts=True)
    return found[essays >= fewest]


def suppressed(essays: np.ndarray) -> np.ndarray:
    """Counts of essays, with 0 in place of the small ones."""
    return np.where(essays >= FEWEST_WRITERS, essays, 0)
