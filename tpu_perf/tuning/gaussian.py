"""Conditioning a Gaussian process on measurements."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg


class Update(NamedTuple):
    """The change from the prior of some unknowns to their posterior."""

    shift: Float[np.ndarray, " unknowns"]
    """To add to their prior means."""
    explained: Float[np.ndarray, "measurements unknowns"]
    """`explained.T @ explained` is to be taken from their prior covariance."""
    log_likelihood: float

    def variances(self, before: np.ndarray | float) -> Float[np.ndarray, " unknowns"]:
        return np.maximum(before - np.square(self.explained).sum(axis=0), 0)


def condition(
    covariance: Float[np.ndarray, "measurements measurements"],
    with_unknowns: Float[np.ndarray, "measurements unknowns"],
    residuals: Float[np.ndarray, " measurements"],
) -> Update:
    """`covariance` includes the noise. `residuals` are the measurements less their prior means."""
    root = linalg.cholesky(covariance, lower=True)
    whitened = linalg.solve_triangular(root, residuals, lower=True)
    explained = linalg.solve_triangular(root, with_unknowns, lower=True)
    log_likelihood = -whitened @ whitened / 2 - np.log(root.diagonal()).sum()
    return Update(whitened @ explained, explained, log_likelihood)
