"""Which configs to measure next, when the aim is to rank them all."""

import numpy as np
from jaxtyping import Float

from tpu_perf.tuning.active.linear_model import NOISE, noise_variance

NEIGHBOURHOOD = 0.05
"""The share of configs on either side whose spread says how easily a config changes rank."""


def most_informative(
    means: Float[np.ndarray, " configs"],
    covariance: Float[np.ndarray, "configs configs"],
    count: int,
) -> list[int]:
    """Greedily, those whose measurement takes most from the variance of the configs' ranks.

    An error in a runtime matters in proportion to how closely other configs crowd round it.
    """
    ordered, reach = np.sort(means), int(NEIGHBOURHOOD * len(means))
    ranks = np.searchsorted(ordered, means)
    spread = ordered.take(ranks + reach, mode="clip") - ordered.take(ranks - reach, mode="clip")
    # An error that all configs share changes no rank, so each is taken against the crowd.
    crowd = (spread + NOISE) ** -2
    crowd /= crowd.sum()
    against_crowd = covariance - crowd @ covariance
    uncertainty = np.maximum(against_crowd.diagonal() - against_crowd @ crowd, 0)
    weights = 1 / (spread**2 + uncertainty + NOISE**2)
    noise = noise_variance(means - means.min())

    chosen: list[int] = []
    for _ in range(count):
        total = covariance.diagonal() + noise
        gains = weights @ against_crowd**2 / total
        gains[chosen] = -np.inf
        chosen.append(best := int(gains.argmax()))
        gain = covariance[best] / total[best]
        against_crowd = against_crowd - np.outer(against_crowd[:, best], gain)
        covariance = covariance - np.outer(covariance[best], gain)
    return chosen
