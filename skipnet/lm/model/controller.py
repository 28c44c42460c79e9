"""The adapter beside a layer, and the head that decides whether the layer runs."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from skipnet.transformer.layers.batch_invariance import matmul
from skipnet.transformer.layers.block import States

FRESH_LOGIT = -3.0
"""A fresh controller's odds of skipping are below every threshold that the paper sweeps."""
ADAPTER_GAIN = 0.25
"""Lets the adapters share LoRA's learning rate, though they write straight into the states."""


class Controller(nnx.Module):
    """Works on states scaled to unit size, since their size grows a hundredfold with depth."""

    def __init__(self, width: int, bottleneck: int, key: PRNGKeyArray) -> None:
        self.down = nnx.Param(jax.random.normal(key, (width, bottleneck)) / math.sqrt(width))
        self.up = nnx.Param(jnp.zeros((bottleneck, width)))
        self.gate = nnx.Param(jnp.zeros(width))
        # A few constant channels dominate the states. Unless the gate's inputs are standardised,
        # it learns through them to treat every token alike.
        self.gate_mean = nnx.Variable(jnp.zeros(width))
        self.gate_scale = nnx.Variable(jnp.ones(width))
        self.gate_bias = nnx.Param(jnp.full((), FRESH_LOGIT, jnp.float32))

    def adapt(self, x: States) -> States:
        """What the adapter adds to the states, whether or not the layer runs."""
        size = _size(x)[..., None]
        hidden = jax.nn.gelu(matmul(x, self.down[...]) / size) * size * ADAPTER_GAIN
        return hidden @ self.up[...]

    def skip_logit(self, x: Float[Array, "... width"]) -> Float[Array, "..."]:
        standard = (unit_sized(x) - self.gate_mean[...]) * self.gate_scale[...]
        return (standard * self.gate[...]).sum(-1) + self.gate_bias[...]


def unit_sized(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return x / _size(x)[..., None]


def _size(x: Array) -> Array:
    return jnp.sqrt(jnp.square(x).mean(-1) + 1e-12)
