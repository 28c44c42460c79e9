"""Whether a model fits a slice of accelerators, worked out from its config.json alone."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from skipnet.lm.decoding.decode import SamplingParams, decode, first_token
from skipnet.lm.decoding.step import KVCache
from skipnet.lm.model.decoder import Decoder, Layer
from skipnet.settings import Precision
from skipnet.transformer.flat import Flat
from skipnet.transformer.layers.attention import KeysValues
from skipnet.transformer.layers.block import Block
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.layers.linear import Linear
from skipnet.transformer.loading.checkpoint import MakeLinear, family_of
from skipnet.transformer.precision import cache_dtype, linear_in
from skipnet.transformer.sharding import abstract_model_mesh, cache_sharding, module_shardings


class Footprint(NamedTuple):
    """Gigabytes on each device, and the decode loop as it lowers for that many TPUs."""

    weights: float
    cache: float
    exported: jax.export.Exported


def decoding_footprint(
    folder: Path, precision: Precision, devices: int, rows: int, slots: int
) -> Footprint:
    """Allocates nothing, and needs no accelerator."""
    mesh = abstract_model_mesh(devices)
    build = partial(blank_decoder, folder, partial(linear_in, precision))
    decoder = described(build, partial(module_shardings, mesh))
    a, whole = decoder.architecture, NamedSharding(mesh, PartitionSpec())

    def everywhere(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=whole)

    shape = rows, a.kv_heads, slots, a.head_width
    stored: Any = jax.ShapeDtypeStruct(
        shape, cache_dtype(precision), sharding=cache_sharding(mesh, shape)
    )
    counts, integer, real = (
        everywhere(jnp.int32, rows),
        everywhere(jnp.int32),
        everywhere(jnp.float32),
    )
    cache = KVCache([KeysValues(stored, stored)] * a.layers, counts)
    thresholds, ends = everywhere(jnp.float32, slots, a.layers), everywhere(jnp.int32, 1)
    rules = SamplingParams(
        thresholds, ends, integer, real, real, real, integer, counts, everywhere(bool)
    )
    states, skipped = everywhere(jnp.float32, rows, a.width), everywhere(bool, rows, a.layers)
    flat = Flat.of(decoder)
    progress = first_token.trace(flat, states, skipped, everywhere(bool, rows), rules).out_info
    exported = jax.export.export(decode, platforms=["tpu"])(flat, cache, progress, rules, integer)
    return Footprint(gigabytes_per_device(decoder), gigabytes_per_device(cache), exported)


def blank_decoder(folder: Path, make_linear: MakeLinear, bottleneck: int = 16) -> Decoder:
    """The model that `folder` describes, with zeros for weights."""
    architecture, weights = family_of(folder).architecture, _Zeros(make_linear)
    layers = [Layer(Block(architecture, weights, index)) for index in range(architecture.layers)]
    return Decoder(EmbeddingsAndHead(architecture, weights), layers).with_fresh_controllers(
        bottleneck
    )


def described(build: Callable[[], Any], shardings: Callable[[Any], Any]) -> Any:
    """What `build` would return, as shapes with their shardings."""
    shapes = jax.eval_shape(build)
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        shardings(shapes),
    )


def gigabytes_per_device(tree: Any) -> float:
    sizes = (
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree)
    )
    return sum(sizes) / 1e9


class _Zeros(NamedTuple):
    make_linear: MakeLinear

    def array(self, name: str, *shape: int) -> jax.Array:
        return jnp.zeros(shape)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        offsets = jnp.zeros(outputs) if bias else None
        return self.make_linear(name, jnp.zeros((outputs, inputs)), offsets)
