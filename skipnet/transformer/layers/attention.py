"""Grouped-query attention over a pass's own tokens and a read-only past."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from runkit import backend
from skipnet.transformer.architecture import Architecture, Rotary
from skipnet.transformer.layers import batch_invariance
from skipnet.transformer.layers.dropout import Dropout, no_dropout
from skipnet.transformer.layers.positions import CosSin, alibi, rope_at, rotate

SHARED = 0
"""The segment that every other segment of its row can see."""

MAX_CHUNKS = 32
SHORTEST_PROMPT = 8
"""Prompts are padded to this. A pass over fewer tokens is a decoding step."""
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
    rope: CosSin | None

    @classmethod
    def at(
        cls, architecture: Architecture, positions: Array, segments: Array | None = None
    ) -> "Placement":
        kind = architecture.positions
        rope = rope_at(kind, positions) if isinstance(kind, Rotary) else None
        return cls(positions, segments, rope)


def attend(
    architecture: Architecture,
    projected: Float[Array, "rows tokens qkv"],
    placement: Placement,
    past: KeysValues | None,
    stand_in: tuple[Array, KeysValues] | None = None,
    drop: Dropout = no_dropout,
    dtype: Any = jnp.float32,
) -> tuple[Float[Array, "rows tokens heads*head"], KeysValues]:
    """Returns the mixed values, and the tokens' own keys and values for the caller to store.

    `projected` holds, for each key head, its queries, its key and its value. `stand_in` is a
    (rows, tokens) mask of 0.0 and 1.0, and what the masked tokens show instead of their own.
    `dtype` is that of an accelerator's products over a whole prompt.
    """
    rows, tokens, _ = projected.shape
    parts = projected.reshape(rows, tokens, architecture.kv_heads, -1, architecture.head_width)
    parts = parts.transpose(0, 2, 3, 1, 4)
    queries, keys, values = parts[:, :, :-2], parts[:, :, -2], parts[:, :, -1]
    if placement.rope is not None:
        queries, keys = rotate(queries, placement.rope), rotate(keys, placement.rope)
    own = KeysValues(keys, values)
    if stand_in is not None:
        share, others = stand_in[0][:, None, :, None], stand_in[1]
        own = jax.tree.map(lambda other, mine: share * other + (1 - share) * mine, others, own)

    chunk = backend.current().query_chunk
    # JAX's attention has no dropout, and would copy the whole KV cache at every decoding step.
    if chunk is None and drop is no_dropout and (past is None or tokens >= SHORTEST_PROMPT):
        return _attend_whole(architecture, queries, own, placement, past, dtype), own
    chunk = max(chunk or tokens, -(-tokens // MAX_CHUNKS))
    mixed = [
        _attend_chunk(
            architecture, start, queries[..., start : start + chunk, :], own, placement, past, drop
        )
        for start in range(0, tokens, chunk)
    ]
    return jnp.concatenate(mixed, axis=3).transpose(0, 3, 1, 2, 4).reshape(rows, tokens, -1), own


def _sources(
    causal: bool, asking: slice, own: KeysValues, placement: Placement, past: KeysValues | None
) -> list[tuple[KeysValues, Array, Array]]:
    """The keys and values that these queries look at, each with its positions and its mask."""
    end = asking.stop if causal else own.keys.shape[2]
    visible = jnp.tri(asking.stop - asking.start, end, asking.start if causal else end, bool)[None]
    if (segments := placement.segments) is not None:
        seen = segments[:, None, :end]
        visible &= (seen == segments[:, asking, None]) | (seen == SHARED)
    sources = [(jax.tree.map(lambda x: x[:, :, :end], own), placement.positions[:, :end], visible)]
    if past is not None:
        slots = jnp.arange(past.keys.shape[2])[None]
        sources.append((past, slots, (slots < placement.positions[:, :1])[:, None]))
    return sources


def _attend_whole(
    architecture: Architecture,
    queries: Float[Array, "rows kv_heads group tokens head"],
    own: KeysValues,
    placement: Placement,
    past: KeysValues | None,
    dtype: Any,
) -> Float[Array, "rows tokens heads*head"]:
    rows, _, _, tokens, width = queries.shape

    def joined(parts: tuple[Array, ...], axis: int, *leading: int) -> Array:
        whole = [jnp.broadcast_to(x, (*leading, *x.shape[len(leading) :])) for x in parts]
        return jnp.concatenate(whole, axis)

    sources = _sources(architecture.causal, slice(0, tokens), own, placement, past)
    stored, positions, visible = zip(*sources, strict=True)
    keys, values = (joined(parts, 2, rows) for parts in zip(*stored, strict=True))
    heads = queries.reshape(rows, -1, tokens, width), keys, values
    bias, mask = None, joined(visible, 2, rows, tokens)[:, None]
    if architecture.positions == "alibi":
        bias = alibi(architecture.heads, joined(positions, 1, rows))[:, :, None] * width**-0.5
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else None):
        q, k, v = (x.swapaxes(1, 2).astype(dtype) for x in heads)
        mixed = jax.nn.dot_product_attention(q, k, v, bias, mask)
    return mixed.reshape(rows, tokens, -1).astype(jnp.float32)


def _attend_chunk(
    architecture: Architecture,
    start: int,
    queries: Float[Array, "rows kv_heads group chunk head"],
    own: KeysValues,
    placement: Placement,
    past: KeysValues | None,
    drop: Dropout,
) -> Float[Array, "rows kv_heads group chunk head"]:
    rows, kv_heads, group, chunk, width = queries.shape
    sources = _sources(architecture.causal, slice(start, start + chunk), own, placement, past)
    flat_queries = queries.reshape(rows, kv_heads, -1, width)
    # Packed rows have one shape, but a prompt's row is padded to the longest of its batch.
    padded = placement.segments is None

    def product(spec: str, x: Array, stored: Array, columns: int) -> Array:
        plain = partial(_einsum, spec)
        return batch_invariance.product(plain, x, stored, columns) if padded else plain(x, stored)

    scores = []
    for source, positions, visible in sources:
        score = product("bhqd,bhkd->bhqk", flat_queries, source.keys, columns=2)
        score = score.reshape(rows, kv_heads, group, chunk, -1)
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
        product("bhqk,bhkd->bhqd", drop(weight), source.values, columns=3)
        for weight, (source, _, _) in zip(weights, sources, strict=True)
    )
    return jnp.reshape(mixed / total, queries.shape)


def _einsum(spec: str, x: Array, stored: Array) -> Array:
    precision = "highest" if stored.dtype == jnp.float32 else None
    x = x.astype(stored.dtype)
    return jnp.einsum(spec, x, stored, precision=precision, preferred_element_type=jnp.float32)
