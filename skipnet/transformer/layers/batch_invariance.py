"""Sums that round alike whatever the batch's size and padding.

XLA's CPU back end picks a kernel by shape, and each kernel adds in its own order. int8 and
bfloat16 magnify a difference in the last bit until, within a few tokens, it changes the text.
These functions keep an operation on one kind of kernel. Other back ends get the plain operation.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

type Product = Callable[[Array, Array], Array]

COLUMNS = 16
"""A product adds each output's terms in order if it has a multiple of this many columns."""


def matmul(x: Float[Array, "... inputs"], weight: Float[Array, "inputs outputs"]) -> Array:
    """`x @ weight`, where one row alone would take a kernel of its own."""

    def as_two_rows(x: Array, weight: Array) -> Array:
        keep = jax.lax.optimization_barrier
        y = keep(keep(jnp.pad(x.reshape(1, -1), [(0, 1), (0, 0)])) @ weight)
        return y[0].reshape(*x.shape[:-1], -1)

    if x.size > x.shape[-1]:
        return x @ weight
    return jax.lax.platform_dependent(x, weight, cpu=as_two_rows, default=jnp.matmul)


def scores(
    product: Product, queries: Array, keys: Float[Array, "rows heads keys head"]
) -> Float[Array, "rows heads queries keys"]:
    """`product(queries, keys)`, for any number of keys."""
    count = keys.shape[2]

    def padded(queries: Array, keys: Array) -> Array:
        more = jnp.pad(keys, [(0, 0), (0, 0), (0, -count % COLUMNS), (0, 0)])
        return product(queries, more)[..., :count]

    if count == 1:
        return product(unfused(queries), unfused(keys))
    if count % COLUMNS == 0:
        return product(queries, keys)
    return jax.lax.platform_dependent(queries, keys, cpu=padded, default=product)


def total(weights: Float[Array, "... keys"], dtype: jnp.dtype) -> Float[Array, "... 1"]:
    """The sum over keys, which trailing zeros leave as it is. `dtype` is that of the values."""

    def as_product(weights: Array) -> Array:
        ones = jax.lax.optimization_barrier(jnp.ones((weights.shape[-1], COLUMNS), dtype))
        return jnp.dot(weights.astype(dtype), ones, preferred_element_type=jnp.float32)[..., :1]

    if weights.shape[-1] == 1:
        return weights
    return jax.lax.platform_dependent(
        weights, cpu=as_product, default=lambda weights: weights.sum(-1, keepdims=True)
    )


def unfused(x: Array) -> Array:
    """`x`, stored before it is read: a sum that is fused with its source adds in another order."""
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)
