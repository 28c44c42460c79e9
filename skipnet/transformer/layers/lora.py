"""Low-rank adaptation, over a float weight (LoRA) or a 4-bit one (QLoRA)."""

import math
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from skipnet.transformer.layers.linear import Linear, Weight, product

NF4_BLOCK = 64


class LoraLinear(Linear):
    """`base` plus `up @ down`. `up` starts at zero, so a fresh one changes nothing."""

    def __init__(self, base: Linear, rank: int, key: PRNGKeyArray) -> None:
        super().__init__(None, base.dtype)
        outputs, inputs = jax.eval_shape(lambda: base.rows(slice(None))).shape
        self.base = base
        self.down = nnx.LoRAParam(jax.random.normal(key, (rank, inputs)) / math.sqrt(inputs))
        self.up = nnx.LoRAParam(jnp.zeros((outputs, rank)))

    def multiply(self, x: Array) -> Array:
        return self.base(x) + product(product(x, self.down[...]), self.up[...])


class FrozenLinear(Linear):
    """Passes gradients back through a transposed copy of its weight, in the same precision."""

    def __init__(self, forward: Linear, transposed: Linear) -> None:
        super().__init__(None, forward.dtype)
        self.forward, self.transposed = forward, transposed

    def multiply(self, x: Array) -> Array:
        return _frozen_matmul(x, self.forward, self.transposed)

    def rows(self, outputs: Array | slice) -> Array:
        return self.forward.rows(outputs)


@jax.custom_vjp
def _frozen_matmul(x: Array, forward: Linear, transposed: Linear) -> Array:
    return forward(x)


_frozen_matmul.defvjp(
    lambda x, forward, transposed: (forward(x), transposed),
    lambda transposed, gradient: (transposed(gradient), None, None),
)


def frozen_weight(linear: Linear) -> Weight:
    """The weight without any low-rank part."""
    return (linear.base if isinstance(linear, LoraLinear) else linear).rows(slice(None))


def merged(base: Linear, down: Weight, up: Weight) -> Weight:
    """The one weight that acts as a trained `LoraLinear` does."""
    return base.rows(slice(None)) + jnp.dot(up, down, precision="highest")


def _normal_float_levels() -> np.ndarray:
    """QLoRA's 16 levels: evenly spaced quantiles of a normal distribution, with an exact zero."""
    quantile, outermost = np.vectorize(NormalDist().inv_cdf), 1 - (1 / 30 + 1 / 32) / 2
    below = -quantile(np.linspace(outermost, 0.5, 8))
    above = quantile(np.linspace(0.5, outermost, 9)[1:])
    return (np.concatenate([below, above]) / above[-1]).astype(np.float32)


NF4_LEVELS = _normal_float_levels()


class Nf4Linear(Linear):
    """A frozen weight at 4.25 bits: two levels to a byte, and a scale for each block."""

    def __init__(self, weight: Weight, bias: Array | None, dtype: Any = jnp.float32) -> None:
        super().__init__(bias, dtype)
        codes, scales = _to_nf4(weight)
        self.codes, self.scales = nnx.Variable(codes), nnx.Variable(scales)

    def multiply(self, x: Array) -> Array:
        return product(x.astype(self.dtype), self.rows(slice(None)).astype(self.dtype))

    def rows(self, outputs: Array | slice) -> Array:
        codes, scales = self.codes[...][outputs], self.scales[...][outputs]
        blocks = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, -1)
        values = jnp.asarray(NF4_LEVELS)[blocks] * scales[..., None].astype(jnp.float32)
        return values.reshape(*codes.shape[:-1], -1)


@jax.jit
def _to_nf4(weight: Array) -> tuple[Array, Array]:
    outputs, inputs = weight.shape
    blocks = weight.astype(jnp.float32).reshape(outputs, -1, math.gcd(inputs, NF4_BLOCK))
    scales = jnp.abs(blocks).max(-1, initial=1e-30).astype(jnp.bfloat16)
    scaled = blocks / scales[..., None]
    levels = sum(
        (scaled > edge).astype(jnp.uint8) for edge in (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2
    )
    pairs = jnp.reshape(levels, (outputs, -1, 2))
    return pairs[..., 0] | pairs[..., 1] << 4, scales
