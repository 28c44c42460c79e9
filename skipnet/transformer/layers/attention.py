"""Grouped-query attention over a pass's own tokens and a read-only past."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from runkit import backend
from runkit.storage.traces import keepable
from skipnet.transformer.architecture import Architecture, Rotary
from skipnet.transformer.layers import batch_invariance
from skipnet.transformer.layers.dropout import Dropout, no_dropout
from skipnet.transformer.layers.positions import CosSin, alibi, rope_at, rotate

SHARED = 0
"""The segment that every other segment of its row can see."""

MAX_CHUNKS = 32
_HIDDEN = -1e30


@keepable
class KeysValues(NamedTuple):
    keys: Float[Array, "rows kv_heads tokens head"]
    values: Float[Array, "rows kv_heads tokens head"]


type Queries = Float[Array, "rows kv_heads group tokens head"]
type _Source = tuple[KeysValues, Int[Array, "#rows keys"], Bool[Array, "#rows tokens keys"]]


@keepable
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

    `stand_in` is a (rows, tokens) mask of 0.0 and 1.0, and what the masked tokens show instead of
    their own. `dtype` is that of an accelerator's products.
    """
    queries, own = split_heads(architecture, projected, placement)
    if stand_in is not None:
        share, others = stand_in[0][:, None, :, None], stand_in[1]
        own = jax.tree.map(lambda other, mine: share * other + (1 - share) * mine, others, own)

    chunk, tokens = backend.current().query_chunk, projected.shape[1]
    # JAX's attention has no dropout.
    if chunk is None and drop is no_dropout:
        return _attend_whole(architecture, queries, own, placement, past, dtype), own
    chunk = max(chunk or tokens, -(-tokens // MAX_CHUNKS))
    # Packed rows have one shape, but a prompt's row is padded to the longest of its batch.
    padded, mixed = placement.segments is None, []
    for start in range(0, tokens, chunk):
        asking = slice(start, min(start + chunk, tokens))
        sources = _sources(architecture.causal, asking, own, placement, past)
        mixed.append(_attend_to(architecture, queries[..., asking, :], sources, padded, drop))
    return _joined_heads(jnp.concatenate(mixed, axis=3)), own


def attend_cached(
    architecture: Architecture,
    queries: Queries,
    cache: KeysValues,
    positions: Int[Array, "rows tokens"],
) -> Float[Array, "rows tokens heads*head"]:
    """Over a cache that holds these tokens too. JAX's attention would copy it at every step."""
    slots, (*_, group, tokens, _) = jnp.arange(cache.keys.shape[2])[None], queries.shape

    def in_chunks(size: int) -> Array:
        def chunk(start: int) -> Array:
            source = cache, slots, slots <= positions[:, start : start + size, None]
            asking = queries[..., start : start + size, :]
            return _attend_to(architecture, asking, [source], True, no_dropout)

        return _joined_heads(jnp.concatenate([chunk(i) for i in range(0, tokens, size)], axis=3))

    if (size := max(1, batch_invariance.NARROW_ROWS // group)) >= tokens:
        return in_chunks(tokens)
    return jax.lax.platform_dependent(
        cpu=lambda: in_chunks(size), default=lambda: in_chunks(tokens)
    )


def split_heads(
    architecture: Architecture, projected: Float[Array, "rows tokens qkv"], placement: Placement
) -> tuple[Queries, KeysValues]:
    """`projected` holds, for each key head, its queries, its key and its value."""
    parts = projected.reshape(
        *projected.shape[:2], architecture.kv_heads, -1, architecture.head_width
    )
    parts = parts.transpose(0, 2, 3, 1, 4)
    queries, keys, values = parts[:, :, :-2], parts[:, :, -2], parts[:, :, -1]
    if placement.rope is not None:
        queries, keys = rotate(queries, placement.rope), rotate(keys, placement.rope)
    return queries, KeysValues(keys, values)


def _joined_heads(mixed: Queries) -> Float[Array, "rows tokens heads*head"]:
    return mixed.transpose(0, 3, 1, 2, 4).reshape(len(mixed), mixed.shape[3], -1)


def _sources(
    causal: bool, asking: slice, own: KeysValues, placement: Placement, past: KeysValues | None
) -> list[_Source]:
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
    queries: Queries,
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


def _attend_to(
    architecture: Architecture,
    queries: Queries,
    sources: list[_Source],
    padded: bool,
    drop: Dropout,
) -> Queries:
    rows, kv_heads, group, chunk, width = queries.shape
    flat_queries = queries.reshape(rows, kv_heads, -1, width)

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
