"""The pass over prompts. Each row decides for itself, and only the rows that run are computed.

The host queues one program for each group of layers. A new prompt length then compiles one group
and not the whole stack, while a program for each layer would spend a fifth of the time starting.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from runkit import backend
from runkit.distributed.devices import DATA_AXIS
from runkit.storage.traces import keepable, traced_once
from skipnet.lm.decoding.prompts import SHORTEST_PROMPT, PromptBatch, bucket
from skipnet.lm.model.decoder import Layer, zero_keys_values
from skipnet.transformer.flat import Flat
from skipnet.transformer.layers.attention import KeysValues, Placement
from skipnet.transformer.layers.block import States
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.sharding import constrained

MOST_LAYERS_IN_GROUP = 8


class Prefilled(NamedTuple):
    states: States
    own: list[KeysValues]
    skipped: list[Bool[Array, " rows"]]
    prefix: Sequence[KeysValues] | None
    start: int
    """How many tokens of `prefix` come before `own`. The rest is padding."""

    @property
    def slots(self) -> int:
        """That a row takes up in a cache, with its padding."""
        return max(self.start + self.own[0].keys.shape[2], bucket(self.start, SHORTEST_PROMPT))


@keepable
class _Carry(NamedTuple):
    """What passes from layer to layer, on the device."""

    x: States
    below: KeysValues
    depth: Int[Array, ""]


@keepable
class _Context(NamedTuple):
    placement: Placement
    lengths: Int[Array, " rows"]
    thresholds: Float[Array, "#rows layers"]


def prefill(
    mesh: Mesh,
    embeddings: Flat[EmbeddingsAndHead],
    groups: Sequence[Flat[list[Layer]]],
    batch: PromptBatch,
    thresholds: Float[np.ndarray, "#rows layers"],
    prefix: Sequence[KeysValues] | None,
) -> Prefilled:
    """`prefix` holds each layer's keys and values for `batch.prefix`, in one row."""
    carry, context = _embed(embeddings, batch.tokens, len(batch.prefix), batch.lengths, thresholds)
    own, skipped = [], []
    for index, group in enumerate(groups):
        size = len(prefix) // len(groups) if prefix else 0
        pasts = prefix[index * size : (index + 1) * size] if prefix else None
        carry, group_own, group_skipped = _apply_group(mesh, group, carry, context, pasts)
        own += group_own
        skipped += group_skipped
    return Prefilled(carry.x, own, skipped, prefix, len(batch.prefix))


def grouped(layers: list[Layer]) -> list[Flat[list[Layer]]]:
    """Groups of one size, which share a compiled program."""
    size = max(n for n in range(1, MOST_LAYERS_IN_GROUP + 1) if len(layers) % n == 0)
    return [Flat.of(layers[start : start + size]) for start in range(0, len(layers), size)]


def last_states(states: States, lengths: Int[Array, " rows"]) -> Float[Array, "rows width"]:
    return states[jnp.arange(len(states)), lengths - 1]


@jax.jit
@traced_once
def _embed(
    flat: Flat[EmbeddingsAndHead], tokens: Array, start: Array, lengths: Array, thresholds: Array
) -> tuple[_Carry, _Context]:
    embeddings = flat.tree
    positions = start + jnp.arange(tokens.shape[1])[None]
    below = zero_keys_values(embeddings.architecture, *tokens.shape)
    carry = _Carry(embeddings.embed(tokens, positions), below, jnp.int32(0))
    return carry, _Context(Placement.at(embeddings.architecture, positions), lengths, thresholds)


@partial(jax.jit, static_argnums=0)
@traced_once
def _apply_group(
    mesh: Mesh, group: Flat[list[Layer]], carry: _Carry, context: _Context, pasts: Sequence | None
) -> tuple[_Carry, list[KeysValues], list[Array]]:
    own, skipped = [], []
    for index, layer in enumerate(group.tree):
        carry, skips = _apply_layer(mesh, layer, carry, context, pasts[index] if pasts else None)
        own.append(carry.below)
        skipped.append(skips)
    return carry, own, skipped


@partial(jax.jit, static_argnums=0)
def _apply_layer(
    mesh: Mesh, layer: Layer, carry: _Carry, context: _Context, past: KeysValues | None
) -> tuple[_Carry, Bool[Array, " rows"]]:
    skips = layer.skips(last_states(carry.x, context.lengths), context.thresholds[:, carry.depth])
    runs = ~skips & (context.lengths > 0)
    rows, tokens, _ = carry.x.shape
    shards = min(rows, mesh.shape[DATA_AXIS])
    each, budget = -(-rows // shards), backend.current().prefill_tokens
    # Chunks of one size, so that little is filled when every row runs.
    chunk = shards * -(-each // min(each, max(1, each * tokens // budget)))
    # The last chunk is filled with an index past the end, whose results are dropped.
    (running,) = jnp.nonzero(runs, size=rows + chunk, fill_value=rows)

    def run_chunk(index: Array, results: tuple[States, KeysValues]) -> tuple[States, KeysValues]:
        chosen = jax.lax.dynamic_slice_in_dim(running, index * chunk, chunk)
        # With one row the block would not depend on the index, and XLA would hoist it out.
        x, _ = jax.lax.optimization_barrier((carry.x[chosen], index))
        x = constrained(mesh, x, "batch tokens width") if shards > 1 else x
        computed = layer.block(x, context.placement, past)
        return jax.tree.map(
            lambda old, new: old.at[chosen].set(new, mode="drop"), results, computed
        )

    y, own = jax.lax.fori_loop(0, -(-runs.sum() // chunk), run_chunk, (carry.x, carry.below))
    return _Carry(layer.adapted(carry.x, y), own, carry.depth + 1), skips
