"""Dropout, as a function that a block applies wherever it belongs."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

type Dropout = Callable[[Array], Array]


def no_dropout(x: Array) -> Array:
    return x


def dropout(rate: float, key: PRNGKeyArray) -> Dropout:
    """Each call draws anew. The rate is rounded to 256ths: a byte for each attention weight
    costs a quarter of what Flax's float does."""
    calls, dropped = itertools.count(), min(round(256 * rate), 255)

    def drop(x: Array) -> Array:
        words = jax.random.bits(jax.random.fold_in(key, next(calls)), (-(-x.size // 4),), "uint32")
        draws = words.view(jnp.uint8)[: x.size].reshape(x.shape)
        return jnp.where(draws >= dropped, x * (256 / (256 - dropped)), 0)

    return drop
