"""What the network and the lexical features make of essays."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from skipnet.essays.data.reading import Essays
from skipnet.essays.model.lexical import LexicalFeatures
from skipnet.essays.model.privacy import suppressed


class Examples(NamedTuple):
    """Essays as a head sees them."""

    essays: Essays
    lexical: LexicalFeatures
    vectors: Float[np.ndarray, "essays width"]
    penalties: Float[np.ndarray, " essays"]
    """For padding and stray marks, in standard deviations of the score."""
    padded: Float[np.ndarray, " essays"]
    stray: Float[np.ndarray, " essays"]
    """The shares of the tokens that are padding, and stray marks."""

    def take(self, rows: np.ndarray) -> "Examples":
        essays, lexical, *arrays = self
        return Examples(essays.take(rows), lexical.take(rows), *(x[rows] for x in arrays))

    @property
    def essay_counts(self) -> Float[np.ndarray, " vocabulary"]:
        """How many different essays use each token, or 0 if only a few do."""
        return suppressed(self.lexical.occurs[self.essays.distinct()].sum(0))

    @property
    def features(self) -> Float[np.ndarray, "essays features"]:
        return np.hstack([self.lexical.surface, self.vectors])
