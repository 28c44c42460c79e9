"""The KV cache, and the pass over new tokens in which each decides which layers it skips."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from runkit.storage.traces import traced_once
from skipnet.lm.model.decoder import Decoder, Layer, zero_keys_values
from skipnet.transformer.layers import batch_invariance
from skipnet.transformer.layers.attention import KeysValues, Placement, attend_cached, split_heads
from skipnet.transformer.layers.block import States
from skipnet.transformer.sharding import CACHE_AXES, constrained

type KVCache = list[KeysValues]
"""A token's slot is its position, so rows of any length share one array per layer."""


class StepOutput(NamedTuple):
    states: States
    cache: KVCache
    skipped: Bool[Array, "rows tokens layers"]
    outvoted: Bool[Array, " rows"]
    """Whether voting overruled a row at any layer."""


@partial(jax.jit, static_argnums=(1, 2, 3))
def resized(cache: KVCache, rows: int, slots: int, mesh: Mesh) -> KVCache:
    """With rows added, and slots added or cut."""

    def padded(stored: Array) -> Array:
        widths = [(0, rows - len(stored), 0), (0, 0, 0), (0, slots - stored.shape[2], 0), (0, 0, 0)]
        return constrained(mesh, jax.lax.pad(stored, stored.dtype.type(0), widths), CACHE_AXES)

    return jax.tree.map(jax.jit(padded), cache)


@partial(jax.jit, static_argnums=6, donate_argnums=0)
@traced_once
def with_prompt(
    cache: KVCache,
    row: int,
    prefix: Sequence[KeysValues] | None,
    start: int,
    own: Sequence[KeysValues],
    source: int,
    mesh: Mesh,
) -> KVCache:
    """`row` takes the first `start` of the prefix's tokens, then a prefill's row `source`."""

    @jax.jit
    def filled(stored: Array, new: Array, shared: Array | None = None) -> Array:
        parts = [] if shared is None else [(shared, 0)]
        for part, slot in [*parts, (jax.lax.dynamic_slice_in_dim(new, source, 1), start)]:
            place = row, 0, slot, 0
            stored = jax.lax.dynamic_update_slice(stored, part.astype(stored.dtype), place)
        return constrained(mesh, stored, CACHE_AXES)

    return jax.tree.map(filled, cache, list(own), *([list(prefix)] if prefix else []))


def step(
    decoder: Decoder,
    tokens: Int[Array, "rows tokens"],
    positions: Int[Array, "rows tokens"],
    cache: KVCache,
    thresholds: Float[Array, "#rows #tokens layers"],
    live: Bool[Array, " rows"],
    voting: ArrayLike = False,
) -> StepOutput:
    """A row that is `voting` follows the majority of the `live` ones."""
    placement = Placement.at(decoder.architecture, positions)
    x = decoder.embeddings.embed(tokens, positions)
    own = zero_keys_values(decoder.architecture, *tokens.shape)
    stored, votes, skipped = [], [], []
    # Unrolled: a scan would copy each layer's weights out of a stack, skipped or not.
    for index, (layer, past) in enumerate(zip(decoder.layers, cache, strict=True)):
        x, own, past, vote, skip = _apply_layer(
            layer, x, own, past, placement, thresholds[..., index], live, voting
        )
        stored.append(past)
        votes.append(vote)
        skipped.append(skip)
    outcome = jnp.stack(skipped, axis=2)
    outvoted = live & (jnp.stack(votes, axis=2) != outcome).any(axis=(1, 2))
    return StepOutput(x, stored, outcome, outvoted)


@jax.jit
def _apply_layer(
    layer: Layer,
    x: States,
    below: KeysValues,
    past: KeysValues,
    placement: Placement,
    threshold: Array,
    live: Array,
    voting: ArrayLike,
) -> tuple[States, KeysValues, KeysValues, Array, Array]:
    """Tokens see each other only through the cache, so several round as they would one by one."""
    x, block, live = batch_invariance.unfused(x), layer.block, live[:, None]
    votes = layer.skips(x, threshold)
    majority = 2 * (votes & live).sum(0) > live.sum()
    # A row that has ended needs no layer.
    skips = jnp.where(jnp.reshape(voting, (-1, 1)), majority, votes) | ~live

    def project() -> tuple[Array, KeysValues]:
        queries, own = split_heads(block.architecture, block.project(x), placement)
        return queries, jax.tree.map(partial(jnp.where, skips[:, None, :, None]), below, own)

    a, (rows, tokens) = block.architecture, skips.shape
    no_queries = jnp.zeros((rows, a.kv_heads, a.heads // a.kv_heads, tokens, a.head_width))
    queries, own = jax.lax.cond(skips.all(), lambda: (no_queries, below), project)

    # Between the conds, the write is in place; inside one, XLA would copy the cache.
    def updated(stored: Array, new: Array, slot: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(stored, new.astype(stored.dtype), slot, axis=1)

    slots = placement.positions[:, 0]
    past = jax.tree.map(lambda stored, new: jax.vmap(updated)(stored, new, slots), past, own)

    def finish() -> States:
        y = block.finish(x, attend_cached(a, queries, past, placement.positions))
        return jnp.where(skips[..., None], x, y)

    y = jax.lax.cond(skips.all(), lambda: x, finish)
    return layer.adapted(x, y), own, past, votes, skips
