"""The cached pass over new tokens, in which each row decides which layers it skips."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from skipnet.lm.model.decoder import Decoder, Layer, zero_keys_values
from skipnet.transformer.layers import batch_invariance
from skipnet.transformer.layers.attention import KeysValues, Placement
from skipnet.transformer.layers.block import States
from skipnet.transformer.sharding import CACHE_AXES, constrained


class KVCache(NamedTuple):
    """A token's slot is its position, so rows of any length share one array per layer."""

    layers: list[KeysValues]
    lengths: Int[Array, " rows"]


class StepOutput(NamedTuple):
    states: States
    cache: KVCache
    skipped: Bool[Array, "rows layers"]
    outvoted: Bool[Array, " rows"]
    """Whether voting overruled a row at any layer."""


def open_cache(
    prefix: Sequence[KeysValues] | None,
    start: Int[Array, ""],
    own: Sequence[KeysValues],
    lengths: Int[Array, " rows"],
    slots: int,
    dtype: Any,
    mesh: Mesh,
) -> KVCache:
    """A prefill's keys and values, after the first `start` of the prefix's."""

    @jax.jit
    def joined(new: Array, shared: Array | None = None) -> Array:
        rows, heads, _, width = new.shape
        stored = jnp.zeros((rows, heads, slots, width), dtype)
        if shared is not None:
            stored = stored.at[:, :, : shared.shape[2]].set(shared.astype(dtype))
        stored = jax.lax.dynamic_update_slice_in_dim(stored, new.astype(dtype), start, axis=2)
        return constrained(mesh, stored, CACHE_AXES)

    parts = (list(own), list(prefix)) if prefix else (list(own),)
    return KVCache(jax.tree.map(joined, *parts), start + lengths)


def step(
    decoder: Decoder,
    tokens: Int[Array, "rows tokens"],
    cache: KVCache,
    thresholds: Float[Array, " layers"],
    live: Bool[Array, " rows"],
    voting: ArrayLike = False,
) -> StepOutput:
    """With `voting`, every row follows the majority of the `live` ones."""
    positions = cache.lengths[:, None] + jnp.arange(tokens.shape[1])
    placement = Placement.at(decoder.architecture, positions)
    x = decoder.embeddings.embed(tokens, positions)
    own = zero_keys_values(decoder.architecture, *tokens.shape)
    stored, votes, skipped = [], [], []
    # Unrolled: a scan would copy each layer's weights out of a stack, skipped or not.
    for layer, past, threshold in zip(decoder.layers, cache.layers, thresholds, strict=True):
        x, own, past, vote, skip = _apply_layer(
            layer, x, own, past, placement, threshold, live, voting
        )
        stored.append(past)
        votes.append(vote)
        skipped.append(skip)
    outcome = jnp.stack(skipped, axis=1)
    outvoted = live & (jnp.stack(votes, axis=1) != outcome).any(axis=1)
    return StepOutput(x, KVCache(stored, cache.lengths + tokens.shape[1]), outcome, outvoted)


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
    x = batch_invariance.unfused(x)
    votes = layer.skips(x[:, -1], threshold)
    majority = 2 * (votes & live).sum() > live.sum()
    # A row that has ended needs no layer.
    skips = jnp.where(voting, majority, votes) | ~live
    y, own = layer(x, below, placement, skips[:, None], past)

    # Outside the cond, the write is in place; inside, XLA would copy the cache.
    def updated(stored: Array, new: Array, slot: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(stored, new.astype(stored.dtype), slot, axis=1)

    slots = placement.positions[:, 0]
    past = jax.tree.map(lambda stored, new: jax.vmap(updated)(stored, new, slots), past, own)
    return y, own, past, votes, skips
