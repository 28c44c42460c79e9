"""int8 weights and activations, with no calibration.

A few channels of a real model's activations are a hundred times the rest, and would take the
whole int8 range. An orthogonal Hadamard rotation of the input, and of the weight to match,
spreads them over their neighbours and leaves the product unchanged.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int8

from skipnet.transformer.layers.batch_invariance import TILE_ROWS, matmul
from skipnet.transformer.layers.linear import Linear, product

ROTATION_WIDTH = 32


def hadamard(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """Rotate each block of channels. The rotation is its own inverse."""
    size = math.gcd(x.shape[-1], ROTATION_WIDTH)
    signs = (-1.0) ** np.bitwise_count(np.arange(size) & np.arange(size)[:, None])
    matrix = (signs / math.sqrt(size)).astype(np.float32)
    return matmul(x.reshape(-1, size), matrix, TILE_ROWS).reshape(x.shape)


@jax.jit
def quantise(x: Float[Array, "... width"]) -> tuple[Int8[Array, "... width"], Float[Array, "..."]]:
    """Rotated rows as integers, and the scale of each."""
    rotated = hadamard(x.astype(jnp.float32))
    scale = jnp.abs(rotated).max(axis=-1, initial=1e-30) / 127
    return jnp.round(rotated * (1 / scale)[..., None]).astype(jnp.int8), scale


class Int8Linear(Linear):
    """One scale per output channel and one per token, so a token never affects another."""

    def __init__(self, weight: Float[Array, "outputs inputs"], bias: Array | None) -> None:
        super().__init__(bias)
        integers, scale = quantise(weight)
        self.weight = nnx.Variable(integers)
        self.scale = nnx.Variable(scale)

    def multiply(self, x: Array) -> Array:
        integers, scale = quantise(x)
        return product(integers, self.weight[...], jnp.int32) * scale[..., None] * self.scale[...]

    def rows(self, outputs: Array | slice) -> Array:
        return hadamard(self.weight[...][outputs] * self.scale[...][outputs][..., None])


class Int8Table(Linear):
    """An embedding or output head.

    The head's largest inputs meet columns that barely vary from token to token, where rounding
    would drown the differences. So the mean row stays in float32, and each column's spread moves
    from the table to its input.
    """

    def __init__(self, weight: Float[Array, "vocabulary width"]) -> None:
        super().__init__(None)
        mean, spread, standard = _standardised(weight)
        self.mean, self.spread = nnx.Variable(mean), nnx.Variable(spread)
        self.standard = Int8Linear(standard, None)

    def multiply(self, x: Array) -> Array:
        return self.standard(x * self.spread[...]) + (x * self.mean[...]).sum(-1, keepdims=True)

    def rows(self, outputs: Array | slice) -> Array:
        return self.standard.rows(outputs) * self.spread[...] + self.mean[...]


@jax.jit
def _standardised(weight: Array) -> tuple[Array, Array, Array]:
    wide = weight.astype(jnp.float32)
    mean, spread = wide.mean(0), wide.std(0) + 1e-12
    return mean, spread, (wide - mean) / spread
