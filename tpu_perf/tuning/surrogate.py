"""Learns from a few measurements which candidate to measure next."""

import itertools

import numpy as np
from jaxtyping import Float
from scipy import special
from scipy.spatial.distance import cdist

from tpu_perf.tuning.gaussian import condition

LENGTH_SCALES = (1.5, 3, 6)
NOISES = (0.01, 0.06)
PRIOR_WEIGHTS = (0.3, 1.5)
"""Hyperparameters that are averaged over: the Matérn kernel's length scale, the noise variance,
and the weight of a trained run's scores."""
TOTAL_SHARE = 0.6
"""Blocks of equal volume have a like overhead and fit the same caches, so a second distance, which
is also averaged over, rests this much on the sum of the coordinates."""


def next_candidate(
    coordinates: Float[np.ndarray, "candidates features"],
    prior: Float[np.ndarray, " candidates"] | None,
    measured: dict[int, float],
) -> int:
    """The candidate of greatest expected improvement, under a Gaussian process.

    `measured` holds times by candidate, and infinity for one that failed.
    """
    known, times = np.array(list(measured)), np.array(list(measured.values()))
    if len(known) == 1:
        # With nothing to go on, the largest blocks have the least overhead.
        gains = coordinates.sum(1) if prior is None else -prior
    else:
        # On this scale the slow candidates all look alike, and the fast ones stand apart.
        targets = -np.sqrt(times.min() / times)
        targets = (targets - targets.mean()) / (targets.std() + 1e-9)
        gains = _expected_improvement(coordinates, prior, known, targets)
    gains[known] = -np.inf
    return int(gains.argmax())


def _expected_improvement(
    coordinates: np.ndarray, prior: np.ndarray | None, known: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    apart, totals = cdist(coordinates, coordinates[known]), coordinates.sum(1)
    by_total = np.sqrt(
        (1 - TOTAL_SHARE) * apart**2 + TOTAL_SHARE * (totals[:, None] - totals[known]) ** 2
    )
    ranks = np.zeros(len(coordinates)) if prior is None else _normal_scores(prior)
    gains, likelihoods = [], []
    settings = (apart, by_total), LENGTH_SCALES, NOISES, PRIOR_WEIGHTS
    for distances, length, noise, weight in itertools.product(*settings):
        scaled = np.sqrt(5) * distances / length
        covariance = (1 + scaled + scaled**2 / 3) * np.exp(-scaled) + 1
        covariance += weight**2 / 4 * np.outer(ranks, ranks[known])
        update = condition(
            covariance[known] + noise * np.eye(len(known)),
            covariance.T,
            targets - weight / 2 * ranks[known],
        )
        mean = weight / 2 * ranks + update.shift
        spread = np.sqrt(np.maximum(update.variances(2 + weight**2 / 4 * ranks**2), 1e-9))
        lead = (mean[known].min() - mean) / spread
        gains.append(
            spread * (lead * special.ndtr(lead) + np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi))
        )
        likelihoods.append(update.log_likelihood)
    return special.softmax(likelihoods) @ np.array(gains)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Ranks as normal quantiles, since a ranking loss gives scores no scale."""
    return special.ndtri((np.searchsorted(np.sort(values), values) + 0.5) / len(values))
