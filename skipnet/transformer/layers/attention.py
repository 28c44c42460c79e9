"""Grouped-query attention over a pass's own tokens and a read-only past."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from runkit import backend
from skipnet.transformer.architecture import Architecture, Rotary
from skipnet.transformer.layers import batch_invariance
from skipnet.transformer.layers.dropout import Dropout, no_dropout
from skipnet.transformer.layers.positions import Turn, alibi, rotate, turn_at

SHARED = 0
"""The segment that every other segment of its row can see."""

MAX_CHUNKS = 32
_HIDDEN = -1e30


class KeysValues(NamedTuple):
    keys: Float[Array, "rows kv_heads tokens head"]
    values: Float[Array, "rows kv_heads tokens head"]


class Placement(NamedTuple):
    """Where a pass's tokens stand. Rows are padded on the right, so padding needs no mask."""

    positions: Int[Array, "rows tokens"]
    """A row sees the slots of the past that lie before its first position."""
    segments: Int[Array, "rows tokens"] | None
    """Of examples packed into one row, which do not see each other."""
    turn: Turn | None

    @classmethod
    def at(
        cls, architecture: Architecture, positions: Array, segments: Array | None = None
    ) -> "Placement":
        kind = architecture.positions
        return cls(
            positions, segments, turn_at(kind, positions) if isinstance(kind, Rotary) else None
        )


def attend(
    architecture: Architecture,
    projected: Float[Array, "rows tokens qkv"],
    placement: Placement,
    past: KeysValues | None,
    stand_in: tuple[Array, KeysValues] | None = None,
    drop: Dropout = no_dropout,
) -> tuple[Float[Array, "rows tokens heads*head"], KeysValues]:
    """Returns the mixed values, and the tokens' own keys and values for the caller to store.

    `projected` holds, for each key head, its queries, its key and its value. `stand_in` is a
    (rows, tokens) mask of 0.0 and 1.0, and what the masked tokens show instead of their own.
    """
    rows, tokens, _ = projected.shape
    parts = projected.reshape(rows, tokens, architecture.kv_heads, -1, architecture.head_width)
    parts = parts.transpose(0, 2, 3, 1, 4)
    queries, keys, values = parts[:, :, :-2], parts[:, :, -2], parts[:, :, -1]
    if placement.turn is not None:
        queries, keys = rotate(queries, placement.turn), rotate(keys, placement.turn)
    own = KeysValues(keys, values)
    if stand_in is not None:
        share, others = stand_in[0][:, None, :, None], stand_in[1]
        own = jax.tree.map(lambda other, mine: share * other + (1 - share) * mine, others, own)

    chunk = max(backend.current().query_chunk, -(-tokens // MAX_CHUNKS))
    mixed = [
        _attend_from(
            architecture, start, queries[..., start : start + chunk, :], own, placement, past, drop
        )
        for start in range(0, tokens, chunk)
    ]
    return jnp.concatenate(mixed, axis=3).transpose(0, 3, 1, 2, 4).reshape(rows, tokens, -1), own


def _attend_from(
    architecture: Architecture,
    start: int,
    queries: Float[Array, "rows kv_heads group chunk head"],
    own: KeysValues,
    placement: Placement,
    past: KeysValues | None,
    drop: Dropout,
) -> Float[Array, "rows kv_heads group chunk head"]:
    rows, kv_heads, group, chunk, width = queries.shape
    asking = slice(start, start + chunk)
    end = asking.stop if architecture.causal else own.keys.shape[2]
    visible = jnp.tri(chunk, end, start if architecture.causal else end, bool)[None]
    if (segments := placement.segments) is not None:
        seen = segments[:, None, :end]
        visible &= (seen == segments[:, asking, None]) | (seen == SHARED)
    sources = [(jax.tree.map(lambda x: x[:, :, :end], own), placement.positions[:, :end], visible)]
    if past is not None:
        slots = jnp.arange(past.keys.shape[2])[None]
        sources.append((past, slots, (slots < placement.positions[:, :1])[:, None]))

    flat_queries = queries.reshape(rows, kv_heads, -1, width)
    # Packed rows have one shape, but a prompt's row is padded to the longest of its batch.
    padded, product = placement.segments is None, partial(_einsum, "bhqd,bhkd->bhqk")
    score_of = partial(batch_invariance.scores, product) if padded else product
    scores = []
    for source, positions, visible in sources:
        score = score_of(flat_queries, source.keys).reshape(rows, kv_heads, group, chunk, -1)
        if architecture.positions == "alibi":
            bias = alibi(architecture.heads, positions)
            score += bias.reshape(len(bias), kv_heads, group, 1, -1)
        score = jnp.where(visible[:, None, None], score * width**-0.5, _HIDDEN)
        scores.append(score.reshape(rows, kv_heads, group * chunk, -1))

    # One softmax over both sources, without copying the past to join them.
    peak = jax.lax.stop_gradient(jnp.stack([s.max(-1, keepdims=True) for s in scores]).max(0))
    weights = [jnp.exp(score - peak) for score in scores]
    total = sum(
        batch_invariance.total(w, source.values.dtype) if padded else w.sum(-1, keepdims=True)
        for w, (source, _, _) in zip(weights, sources, strict=True)
    )
    mixed = sum(
        _einsum("bhqk,bhkd->bhqd", drop(weight), source.values)
        for weight, (source, _, _) in zip(weights, sources, strict=True)
    )
    return jnp.reshape(mixed / total, queries.shape)


def _einsum(subscripts: str, x: Array, stored: Array) -> Array:
    precision = "highest" if stored.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts,
        x.astype(stored.dtype),
        stored,
        precision=precision,
        preferred_element_type=jnp.float32,
    )
