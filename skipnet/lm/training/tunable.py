"""The model as training holds it: layers stacked, and the trained arrays known by name."""

import re
import zlib
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from runkit.errors import UserError
from skipnet.lm.decoder import Decoder, Layer
from skipnet.lm.forced import stacked
from skipnet.lm.training.settings import TrainSettings, Tuning
from skipnet.settings import Precision
from skipnet.transformer import checkpoint
from skipnet.transformer.ends import Ends
from skipnet.transformer.linear import FloatLinear, Linear
from skipnet.transformer.lora import FrozenLinear, LoraLinear, Nf4Linear, merged
from skipnet.transformer.precision import linear_in

Group = Literal["backbone", "adapters", "gates"]
Tuned = dict[str, Any]
"""Arrays with a leading axis of layers, by names such as block.qkv.up or controller.gate."""

_GROUPS = {
    "backbone": r"block\.(qkv|out|up|down)\.(up|down|weight|bias)",
    "adapters": r"controller\.(up|down)",
    "gates": r"controller\.gate(_bias)?",
}


class Tunable(NamedTuple):
    ends: Ends
    layers: Layer

    @classmethod
    def of(cls, decoder: Decoder) -> "Tunable":
        return cls(decoder.ends, stacked(decoder.layers))

    def arrays(self, *groups: Group) -> Tuned:
        pattern = "|".join(_GROUPS[group] for group in groups)
        named = ((_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(self.layers))
        return {name: x.astype(jnp.float32) for name, x in named if re.fullmatch(pattern, name)}

    def holding(self, tuned: Tuned) -> "Tunable":
        def chosen(path: tuple, leaf: Array) -> Array:
            return jnp.asarray(tuned.get(_name(path), leaf), leaf.dtype)

        return self._replace(layers=jax.tree.map_with_path(chosen, self.layers))


def load_tunable(folder: Path, settings: TrainSettings, mesh: Mesh) -> Tunable:
    ends, blocks = checkpoint.load(folder, partial(training_linear, settings), mesh)
    decoder = Decoder(ends, [Layer(block) for block in blocks])
    return Tunable.of(decoder.with_fresh_controllers(settings.bottleneck, settings.seed))


def training_linear(
    settings: TrainSettings, name: str, weight: Array, bias: Array | None
) -> Linear:
    precision = settings.train_precision or ("int8" if settings.tuning == "lora" else "bfloat16")
    in_block = name.startswith("blocks.")
    base: Linear
    if precision == "int8":
        if settings.tuning != "lora":
            raise UserError(f"--tuning {settings.tuning} cannot train in int8; use bfloat16")
        # In int8, the head's gradient would lose the many small probabilities.
        kept: Precision = "int8" if in_block else "bfloat16"
        base = FrozenLinear(
            linear_in(kept, name, weight, bias), linear_in(kept, name, weight.T, None)
        )
    elif in_block and settings.tuning == "qlora":
        base = Nf4Linear(weight, bias, precision)
    else:
        base = FloatLinear(weight, bias, precision)
    if not in_block or settings.tuning == "full":
        return base
    key = jax.random.fold_in(jax.random.key(settings.seed), zlib.crc32(name.encode()))
    return LoraLinear(base, settings.rank, key)


def tuned_linear(
    tuned: Tuned, tuning: Tuning, precision: Precision, name: str, weight: Array, bias: Array | None
) -> Linear:
    """For inference: one weight, with what training changed merged in."""
    if name.startswith("blocks."):
        _, index, role = name.split(".")
        own = {
            key.rpartition(".")[2]: stack[int(index)]
            for key, stack in tuned.items()
            if key.startswith(f"block.{role}.")
        }
        if "up" in own:
            base = (Nf4Linear if tuning == "qlora" else FloatLinear)(weight, None)
            weight = merged(base, own["down"], own["up"])
        elif own:
            weight, bias = jax.device_put(own["weight"], weight.sharding), own.get("bias")
    return linear_in(precision, name, weight, bias)


def with_tuned_controllers(decoder: Decoder, tuned: Tuned, bottleneck: int) -> Decoder:
    if not any(name.startswith("controller.") for name in tuned):
        return decoder

    def filled(index: int, layer: Layer) -> Layer:
        own = {name: x[index] for name, x in tuned.items() if name.startswith("controller.")}
        return Tunable(decoder.ends, layer).holding(own).layers

    fresh = decoder.with_fresh_controllers(bottleneck).layers
    return decoder._replace(layers=[filled(*pair) for pair in enumerate(fresh)])


def _name(path: tuple) -> str:
    """The last key is the box in which Flax keeps an array."""
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")
