"""Sums that round alike whatever the batch's size and padding.

XLA's CPU back end picks a kernel by shape, and each kernel adds in its own order. int8 and
bfloat16 magnify a difference in the last bit until, within a few tokens, it changes the text.
These functions keep an operation on one kind of kernel. Other back ends get the plain operation.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

type Product = Callable[[Array, Array], Array]

NARROW_ROWS = 8
"""Attention's products go to one library with up to this many queries, and to another with more."""
TILE_ROWS = 16
"""With AVX-512, a product of fewer rows goes to another library, and a narrower one needs more."""


def _columns(dtype: jnp.dtype) -> int:
    """A product adds each output's terms in order if it has a multiple of this many columns.

    Float32 has a kernel for each narrower tile, and AVX-512's tiles are the widest.
    """
    return 64 if dtype == jnp.float32 else 16


def matmul(x: Float[Array, "... inputs"], weight: Array, fewest_rows: int = 2) -> Array:
    """`x @ weight` in float32, where fewer rows than this would take a kernel of their own."""
    dot = partial(jnp.dot, preferred_element_type=jnp.float32)
    rows, keep = x.size // x.shape[-1], jax.lax.optimization_barrier

    def padded(x: Array, weight: Array) -> Array:
        y = keep(dot(keep(jnp.pad(x.reshape(rows, -1), [(0, fewest_rows - rows), (0, 0)])), weight))
        return y[:rows].reshape(*x.shape[:-1], -1)

    if rows >= fewest_rows:
        return dot(x, weight)
    return jax.lax.platform_dependent(x, weight, cpu=padded, default=dot)


def product(of: Product, left: Array, right: Array, axis: int) -> Array:
    """`of(left, right)`, whose columns come from this axis of `right`, however many there are."""
    count, columns = right.shape[axis], _columns(right.dtype)

    def padded(left: Array, right: Array) -> Array:
        widths = [(0, -count % columns * (i == axis)) for i in range(right.ndim)]
        return of(left, jnp.pad(right, widths))[..., :count]

    if count == 1:
        return of(unfused(left), unfused(right))
    if count % columns == 0:
        return of(left, right)
    return jax.lax.platform_dependent(left, right, cpu=padded, default=of)


def total(weights: Float[Array, "... keys"], dtype: jnp.dtype) -> Float[Array, "... 1"]:
    """The sum over keys, which trailing zeros leave as it is. `dtype` is that of the values."""

    def as_product(weights: Array) -> Array:
        ones = jax.lax.optimization_barrier(jnp.ones((weights.shape[-1], _columns(dtype)), dtype))
        return matmul(weights.astype(dtype), ones, 4 * TILE_ROWS)[..., :1]

    if weights.shape[-1] == 1:
        return weights
    return jax.lax.platform_dependent(
        weights, cpu=as_product, default=lambda weights: weights.sum(-1, keepdims=True)
    )


def unfused(x: Array) -> Array:
    """`x`, stored before it is read: a sum that is fused with its source adds in another order."""
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)
