"""The decoding loop on the device. A pass drafts a few tokens, and checks them with the next."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from runkit.backend import DecodingJit
from runkit.storage.traces import keepable, traced_once
from skipnet.lm.decoding.sampling import AnyArray, SamplingParams, next_tokens
from skipnet.lm.decoding.speculative import with_drafts
from skipnet.lm.decoding.step import KVCache, step
from skipnet.lm.model.decoder import Decoder
from skipnet.lm.model.draft_head import DraftHead
from skipnet.transformer.flat import Flat


class DecodeBatch(NamedTuple):
    """The rows as the host hands them over. `window` is the most that a call can generate."""

    text: Int[AnyArray, "rows slots"]
    """The prompt and its continuation. The cache holds all but the last token."""
    lengths: Int[AnyArray, " rows"]
    limits: Int[AnyArray, " rows"]
    """The length at which a row must end; 0 in an empty row."""
    features: Float[AnyArray, "rows width"]
    """The output head's input that gave the last token."""
    thresholds: Float[AnyArray, "rows window layers"]
    end_tokens: Int[AnyArray, "rows ends"]
    voting: Bool[AnyArray, " rows"]
    sampling: SamplingParams


@keepable
class GeneratedTokens(NamedTuple):
    """Each row's new tokens, with the features and the skipped layers behind each."""

    tokens: Int[AnyArray, "rows window"]
    features: Float[AnyArray, "rows window width"]
    skipped: Bool[AnyArray, "rows window layers"]
    counts: Int[AnyArray, " rows"]
    outvoted: Bool[AnyArray, " rows"]
    passes: Int[AnyArray, " rows"]


class _DecodeState(NamedTuple):
    cache: KVCache
    text: Int[Array, "rows slots"]
    features: Float[Array, "rows width"]
    live: Bool[Array, " rows"]
    generated: GeneratedTokens


@DecodingJit
@traced_once
def first_token(
    flat: Flat[Decoder],
    states: Float[Array, "rows width"],
    skipped: Bool[Array, "rows layers"],
    text: Int[Array, "rows slots"],
    sampling: SamplingParams,
) -> GeneratedTokens:
    """From the states that prefill reached."""
    decoder, ones = flat.tree, jnp.ones(len(states), int)
    features = decoder.embeddings.features(states[:, None])
    tokens = next_tokens(decoder, features, text, sampling.prompt_length[:, None], sampling)
    return GeneratedTokens(tokens, features, skipped[:, None], ones, ones < 0, ones)


@partial(DecodingJit, donate_argnums=2, static_argnames="drafts")
@traced_once
def decode(
    flat: Flat[Decoder],
    head: Flat[DraftHead | None],
    cache: KVCache,
    batch: DecodeBatch,
    passes: int,
    fewest_live: int,
    drafts: int,
) -> tuple[KVCache, GeneratedTokens]:
    """Go on for `passes`, or until the window is full or under `fewest_live` rows are left."""
    decoder, (count, window, layers) = flat.tree, batch.thresholds.shape
    rows, offsets = jnp.arange(count)[:, None], jnp.arange(drafts + 1)

    def one_pass(state: _DecodeState) -> _DecodeState:
        cache, text, features, live, generated = state
        lengths, places = batch.lengths + generated.counts, generated.counts[:, None] + offsets
        text = with_drafts(decoder.embeddings, head.tree, text, lengths, features, drafts)
        ends = lengths[:, None] + offsets
        read, thresholds = text[rows, ends - 1], batch.thresholds[rows, places]
        out = step(decoder, read, ends - 1, cache, thresholds, live, batch.voting)
        features = decoder.embeddings.features(out.states)
        tokens = next_tokens(decoder, features, text, ends, batch.sampling)

        ended = (tokens[..., None] == batch.end_tokens[:, None]).any(2)
        ended |= ends + 1 >= batch.limits[:, None]
        accepted = jnp.cumprod((tokens[:, :-1] == read[:, 1:]) & ~ended[:, :-1], axis=1).sum(1)
        generated = GeneratedTokens(
            generated.tokens.at[rows, places].set(tokens),
            generated.features.at[rows, places].set(features),
            generated.skipped.at[rows, places].set(out.skipped),
            generated.counts + live * (1 + accepted),
            generated.outvoted | out.outvoted,
            generated.passes + live,
        )
        last, text = (rows[:, 0], accepted), text.at[rows, ends].set(tokens)
        return _DecodeState(out.cache, text, features[last], live & ~ended[last], generated)

    def goes_on(state: _DecodeState) -> Array:
        has_room = state.generated.counts.max() + drafts < window
        return (
            has_room & (state.live.sum() >= fewest_live) & (state.generated.passes.max() < passes)
        )

    nothing = GeneratedTokens(
        jnp.zeros((count, window), int),
        jnp.zeros((count, window, batch.features.shape[1])),
        jnp.zeros((count, window, layers), bool),
        *(jnp.zeros(count, kind) for kind in (int, bool, int)),
    )
    start = _DecodeState(cache, batch.text, batch.features, batch.limits > 0, nothing)
    end = jax.lax.while_loop(goes_on, one_pass, start)
    return end.cache, end.generated
