"""The transformer block of every family."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from skipnet.transformer.architecture import Architecture
from skipnet.transformer.layers.attention import KeysValues, Placement, attend
from skipnet.transformer.layers.batch_invariance import unfused
from skipnet.transformer.layers.dropout import Dropout, no_dropout
from skipnet.transformer.layers.linear import Linear

type States = Float[Array, "rows tokens width"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Weights(Protocol):
    """Where a module gets its parameters, by our names for them."""

    def array(self, name: str, *shape: int) -> Array: ...

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear: ...


def gate_run(mlp_width: int) -> int:
    """A gated MLP's weight alternates runs of gates and values, so that a shard holds both."""
    return math.gcd(mlp_width, 32)


class Norm(nnx.Module):
    def __init__(
        self, architecture: Architecture, weights: Weights, name: str, width: int | None = None
    ) -> None:
        self.centred = architecture.norm == "layer"
        self.epsilon = architecture.norm_epsilon

        def vector(part: str) -> nnx.Param:
            return nnx.Param(weights.array(f"{name}.{part}", width or architecture.width))

        self.scale = vector("weight") if architecture.norm_affine else None
        self.shift = vector("bias") if architecture.norm_affine and self.centred else None

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        if self.centred:
            x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        if self.scale is not None:
            x *= self.scale[...]
        return x if self.shift is None else x + self.shift[...]


class Block(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Weights, index: int) -> None:
        self.architecture = a = architecture
        name = f"blocks.{index}"
        qkv_width = (a.heads + 2 * a.kv_heads) * a.head_width
        one_norm = a.wiring == "parallel_one_norm"
        self.attention_norm = Norm(a, weights, f"{name}.attention_norm")
        self.qkv = weights.linear(f"{name}.qkv", qkv_width, a.width, a.qkv_bias)
        self.query_norm, self.key_norm = (
            Norm(a, weights, f"{name}.{role}", a.head_width) if a.qk_norm else None
            for role in ("query_norm", "key_norm")
        )
        self.out = weights.linear(f"{name}.out", a.width, a.heads * a.head_width, a.out_bias)
        self.mlp_norm = None if one_norm else Norm(a, weights, f"{name}.mlp_norm")
        self.up = weights.linear(f"{name}.up", a.mlp_width * (1 + a.gated), a.width, a.mlp_bias)
        self.down = weights.linear(f"{name}.down", a.width, a.mlp_width, a.mlp_bias)

    def __call__(
        self,
        x: States,
        placement: Placement,
        past: KeysValues | None = None,
        stand_in: tuple[Array, KeysValues] | None = None,
        drop: Dropout = no_dropout,
    ) -> tuple[States, KeysValues]:
        """The next states, and these tokens' keys and values. See `attend` for the arguments."""
        a, dtype = self.architecture, self.qkv.dtype
        mixed, own = attend(a, self.project(x), placement, past, stand_in, drop, dtype)
        return self.finish(x, mixed, drop), own

    def finish(self, x: States, mixed: Array, drop: Dropout = no_dropout) -> States:
        """What comes after attention, which gave `mixed`."""
        attended, hidden = self.expand(x, mixed)
        y = attended + drop(self.down(hidden))
        return self.mlp_norm(y) if self.mlp_norm and self.architecture.wiring == "post_norm" else y

    def expand(self, x: States, mixed: Array) -> tuple[States, Float[Array, "rows tokens mlp"]]:
        """The states after attention, and the MLP's activations."""
        wiring, mlp_norm = self.architecture.wiring, self.mlp_norm or self.attention_norm
        attended = x + self.out(mixed)
        if wiring == "post_norm":
            attended = inputs = self.attention_norm(attended)
        else:
            inputs = mlp_norm(attended if wiring == "pre_norm" else x)
        return attended, _activated(self.architecture, self.up(inputs))

    def project(self, x: States) -> Float[Array, "rows tokens qkv"]:
        """From the block's input to each key head's queries, key and value, before RoPE."""
        a = self.architecture
        projected = self.qkv(x if a.wiring == "post_norm" else self.attention_norm(x))
        if self.query_norm is None or self.key_norm is None:
            return projected
        heads = projected.reshape(*x.shape[:-1], a.kv_heads, -1, a.head_width)
        queries, key, value = heads[..., :-2, :], heads[..., -2:-1, :], heads[..., -1:, :]
        normalised = [self.query_norm(queries), self.key_norm(key), value]
        return jnp.concatenate(normalised, axis=-2).reshape(projected.shape)


# Recomputing this in the backward pass is cheaper than storing its four intermediates.
@partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
def _activated(architecture: Architecture, hidden: Array) -> Array:
    activation = ACTIVATIONS[architecture.activation]
    if not architecture.gated:
        return activation(hidden)
    # Fused with the scaling of the product before it, this is not vectorised.
    hidden = unfused(hidden)
    gates, values = jnp.split(hidden.reshape(-1, 2 * gate_run(architecture.mlp_width)), 2, axis=1)
    return (activation(gates) * values).reshape(*hidden.shape[:-1], -1)
