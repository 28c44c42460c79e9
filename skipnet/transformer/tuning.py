"""Weights as training holds them, the trained arrays by name, and the way back to inference."""

import re
import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from runkit import backend
from runkit.errors import UserError
from skipnet.settings import Precision, Tuning
from skipnet.transformer.layers.linear import FloatLinear, Linear
from skipnet.transformer.layers.lora import FrozenLinear, LoraLinear, Nf4Linear, merged
from skipnet.transformer.precision import linear_in

type Tuned = dict[str, Any]
"""Arrays by their place in a tree of modules, such as block.qkv.up."""


def arrays_named(pattern: str, modules: Any) -> Tuned:
    """The arrays of `modules` whose names match `pattern`, in float32."""
    named = ((_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(modules))
    return {name: x.astype(jnp.float32) for name, x in named if re.fullmatch(pattern, name)}


def holding[T](modules: T, tuned: Tuned) -> T:
    """`modules`, with the arrays that `tuned` names replaced."""

    def chosen(path: tuple, leaf: Array) -> Array:
        return jnp.asarray(tuned.get(_name(path), leaf), leaf.dtype)

    return jax.tree.map_with_path(chosen, modules)


def trainable_linear(
    name: str,
    weight: Array,
    bias: Array | None,
    *,
    tuning: Tuning,
    precision: Precision | None,
    rank: int,
    seed: int,
) -> Linear:
    """A layer in the form that `tuning` trains; by default in the back end's fastest precision."""
    precision = precision or (backend.current().lora_precision if tuning == "lora" else "bfloat16")
    in_block = name.startswith("blocks.")
    base: Linear
    if precision == "int8":
        if tuning != "lora":
            raise UserError(f"--tuning {tuning} cannot train in int8; use bfloat16")
        # In int8, the head's gradient would lose the many small probabilities.
        kept: Precision = "int8" if in_block else "bfloat16"
        base = FrozenLinear(
            linear_in(kept, name, weight, bias), linear_in(kept, name, weight.T, None)
        )
    elif in_block and tuning == "qlora":
        base = Nf4Linear(weight, bias, precision)
    else:
        base = FloatLinear(weight, bias, precision)
    if not in_block or tuning == "full":
        return base
    key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
    return LoraLinear(base, rank, key)


def trained_weight(
    tuned: Tuned, module: str, weight: Array, bias: Array | None, *, nf4: bool = False
) -> tuple[Array, Array | None]:
    """A pretrained weight and bias, with what training did to `module` merged in."""
    if f"{module}.up" in tuned:
        base = (Nf4Linear if nf4 else FloatLinear)(weight, None)
        return merged(base, tuned[f"{module}.down"], tuned[f"{module}.up"]), bias
    if f"{module}.weight" in tuned:
        trained = jax.device_put(tuned[f"{module}.weight"], weight.sharding)
        return trained, tuned.get(f"{module}.bias")
    return weight, bias


def _name(path: tuple) -> str:
    """The last key is the box in which Flax keeps an array."""
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")
