"""The memory that a model needs on each device, worked out from its config.json alone."""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from runkit.distributed.devices import MODEL_AXIS
from skipnet.lm.model.decoder import Decoder, Layer
from skipnet.settings import Precision
from skipnet.transformer.layers.block import Block
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.layers.linear import Linear
from skipnet.transformer.loading.checkpoint import MakeLinear, family_of
from skipnet.transformer.precision import cache_dtype, linear_in
from skipnet.transformer.sharding import CACHE_AXES, module_shardings, sharding_of


class Footprint(NamedTuple):
    """Gigabytes on each device, before activations."""

    weights: float
    cache: float


def decoding_footprint(
    folder: str | Path, precision: Precision, devices: int, rows: int, slots: int
) -> Footprint:
    """Work out the memory of decoding. This allocates nothing, and needs no accelerator.

    Args:
        folder: Holds the model's config.json.
        precision: Of the weights.
        devices: How many share one copy of the weights.
        rows: How many prompts those devices decode together.
        slots: The tokens of a prompt and its continuation.
    """
    decoder = jax.eval_shape(lambda: blank_decoder(folder, partial(linear_in, precision)))
    a, mesh = decoder.architecture, AbstractMesh((devices,), (MODEL_AXIS,))
    shape = 2 * a.layers, rows, a.kv_heads, slots, a.head_width
    stored = math.prod(sharding_of(mesh, shape, CACHE_AXES).shard_shape(shape))
    cache = stored * jnp.dtype(cache_dtype(precision)).itemsize / 1e9
    return Footprint(gigabytes_per_device(decoder, devices), cache)


def blank_decoder(folder: str | Path, make_linear: MakeLinear, bottleneck: int = 16) -> Decoder:
    """The model that `folder` describes, with zeros for weights. Call it under `eval_shape`."""
    a, weights = family_of(Path(folder).expanduser()).architecture, _Zeros(make_linear)
    layers = [Layer(Block(a, weights, index)) for index in range(a.layers)]
    return Decoder(EmbeddingsAndHead(a, weights), layers).with_fresh_controllers(bottleneck)


def decoder_shapes(folder: Path, make_linear: MakeLinear) -> Decoder:
    """The folder's model with shapes for arrays, and no controllers. It traces only one block."""
    a, weights = family_of(folder).architecture, _Zeros(make_linear)
    embeddings, block = jax.eval_shape(
        lambda: (EmbeddingsAndHead(a, weights), Block(a, weights, 0))
    )
    return Decoder(embeddings, [Layer(block)] * a.layers)


def gigabytes_per_device(modules: Any, devices: int) -> float:
    """Of modules whose weights are split over that many devices."""
    shardings = module_shardings(AbstractMesh((devices,), (MODEL_AXIS,)), modules)
    pairs = zip(jax.tree.leaves(modules), jax.tree.leaves(shardings), strict=True)
    return sum(math.prod(on.shard_shape(x.shape)) * x.dtype.itemsize for x, on in pairs) / 1e9


class _Zeros(NamedTuple):
    make_linear: MakeLinear

    def array(self, name: str, *shape: int) -> jax.Array:
        return jnp.zeros(shape)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        offsets = jnp.zeros(outputs) if bias else None
        return self.make_linear(name, jnp.zeros((outputs, inputs)), offsets)
