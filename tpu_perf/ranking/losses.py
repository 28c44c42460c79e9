"""Losses over one graph's configs. Scores are log costs, so lower means faster."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import rax
from jaxtyping import Array, Bool, Float

from tpu_perf.settings import LossName

LIST_LENGTH = 32
"""A block is cut into lists this long, which keeps the pairs few and the scans short."""


class Labels(NamedTuple):
    ranks: Float[np.ndarray, " configs"]
    """Taken in float64, because float32 would merge runtimes that nearly tie."""
    log_seconds: Float[np.ndarray, " configs"]
    is_config: Bool[np.ndarray, " configs"]

    @classmethod
    def of(cls, seconds: Float[np.ndarray, " configs"], length: int) -> "Labels":
        ranks = np.unique(seconds, return_inverse=True)[1]
        columns = ranks.astype(np.float32), np.log(seconds).astype(np.float32), seconds > 0
        return cls(*(np.pad(column, (0, length - len(seconds))) for column in columns))


def graph_loss(
    name: LossName, scores: Float[Array, " configs"], labels: Labels, sharpness: Float[Array, ""]
) -> Float[Array, ""]:
    """The mean loss per config, or per pair for the hinge. Real configs come before padding.

    With `s = -sharpness * standardised scores`, and configs taken fastest first:
        listmle: log(sum_{j >= i} exp s_j) - s_i, ties in the order given
        hinge:   max(0, 1 - (s_i - s_j)) where i is faster than j
        mse:     (score - log seconds) ** 2
    """
    if name == "mse":
        return rax.pointwise_mse_loss(scores, labels.log_seconds, where=labels.is_config)
    logits = _as_lists(-sharpness * _standardise(scores, labels.is_config))
    speed, where = _as_lists(-labels.ranks), _as_lists(labels.is_config)
    if name == "hinge":
        return rax.pairwise_hinge_loss(logits, speed, where=where)
    return rax.listmle_loss(logits, speed, where=where, reduce_fn=jnp.sum) / where.sum()


def _standardise(scores: Array, where: np.ndarray) -> Array:
    """Runtimes span 2% in one graph and 500% in another, and both should count alike."""
    centred = scores - jnp.mean(scores, where=where)
    return centred * jax.lax.rsqrt(jnp.mean(centred**2, where=where) + 1e-10)


def _as_lists(values: Array | np.ndarray) -> Array:
    return jnp.pad(values, (0, -len(values) % LIST_LENGTH)).reshape(-1, LIST_LENGTH)
