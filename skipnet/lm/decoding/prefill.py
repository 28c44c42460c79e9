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
from skipnet.lm.decoding.prompts import PromptBatch
from skipnet.lm.model.decoder import Layer, nothing_below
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


class _Flow(NamedTuple):
    """What passes from layer to layer, on the device."""

    x: States
    below: KeysValues
    depth: Int[Array, ""]


class _Fixed(NamedTuple):
    placement: Placement
    lengths: Int[Array, " rows"]
    thresholds: Float[Array, "#rows layers"]


def prefill(
    mesh: Mesh,
    ends: Flat[EmbeddingsAndHead],
    groups: Sequence[Flat[list[Layer]]],
    batch: PromptBatch,
    thresholds: Float[np.ndarray, "#rows layers"],
    prefix: Sequence[KeysValues] | None,
) -> Prefilled:
    """`prefix` holds each layer's keys and values for `batch.prefix`, in one row."""
    flow, fixed = _embed(ends, batch.tokens, len(batch.prefix), batch.lengths, thresholds)
    own, skipped = [], []
    for index, group in enumerate(groups):
        size = len(prefix) // len(groups) if prefix else 0
        pasts = prefix[index * size : (index + 1) * size] if prefix else None
        flow, group_own, group_skipped = _through_group(mesh, group, flow, fixed, pasts)
        own += group_own
        skipped += group_skipped
    return Prefilled(flow.x, own, skipped)


def grouped(layers: list[Layer]) -> list[Flat[list[Layer]]]:
    """Groups of one size, which share a compiled program."""
    size = max(n for n in range(1, MOST_LAYERS_IN_GROUP + 1) if len(layers) % n == 0)
    return [Flat.of(layers[start : start + size]) for start in range(0, len(layers), size)]


def last_states(states: States, lengths: Int[Array, " rows"]) -> Float[Array, "rows width"]:
    return states[jnp.arange(len(states)), lengths - 1]


@jax.jit
def _embed(
    flat: Flat[EmbeddingsAndHead], tokens: Array, start: Array, lengths: Array, thresholds: Array
) -> tuple[_Flow, _Fixed]:
    ends = flat.tree
    positions = start + jnp.arange(tokens.shape[1])[None]
    below = nothing_below(ends.architecture, *tokens.shape)
    flow = _Flow(ends.embed(tokens, positions), below, jnp.int32(0))
    return flow, _Fixed(Placement.at(ends.architecture, positions), lengths, thresholds)


@partial(jax.jit, static_argnums=0)
def _through_group(
    mesh: Mesh, group: Flat[list[Layer]], flow: _Flow, fixed: _Fixed, pasts: Sequence | None
) -> tuple[_Flow, list[KeysValues], list[Array]]:
    own, skipped = [], []
    for index, layer in enumerate(group.tree):
        flow, skips = _through(mesh, layer, flow, fixed, pasts[index] if pasts else None)
        own.append(flow.below)
        skipped.append(skips)
    return flow, own, skipped


@partial(jax.jit, static_argnums=0)
def _through(
    mesh: Mesh, layer: Layer, flow: _Flow, fixed: _Fixed, past: KeysValues | None
) -> tuple[_Flow, Bool[Array, " rows"]]:
    skips = layer.skips(last_states(flow.x, fixed.lengths), fixed.thresholds[:, flow.depth])
    runs = ~skips & (fixed.lengths > 0)
    rows, tokens, _ = flow.x.shape
    shards = min(rows, mesh.shape[DATA_AXIS])
    each, budget = -(-rows // shards), backend.current().prefill_tokens
    # Chunks of one size, so that little is filled when every row runs.
    chunk = shards * -(-each // min(each, max(1, each * tokens // budget)))
    # The last chunk is filled with an index past the end, whose results are dropped.
    (running,) = jnp.nonzero(runs, size=rows + chunk, fill_value=rows)

    def run_chunk(index: Array, results: tuple[States, KeysValues]) -> tuple[States, KeysValues]:
        chosen = jax.lax.dynamic_slice_in_dim(running, index * chunk, chunk)
        # With one row the block would not depend on the index, and XLA would hoist it out.
        x, _ = jax.lax.optimization_barrier((flow.x[chosen], index))
        x = constrained(mesh, x, "batch tokens width") if shards > 1 else x
        computed = layer.block(x, fixed.placement, past)
        return jax.tree.map(
            lambda old, new: old.at[chosen].set(new, mode="drop"), results, computed
        )

    y, own = jax.lax.fori_loop(0, -(-runs.sum() // chunk), run_chunk, (flow.x, flow.below))
    return _Flow(layer.adapted(flow.x, y), own, flow.depth + 1), skips
