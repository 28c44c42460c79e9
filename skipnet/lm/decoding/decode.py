"""Greedy and sampled decoding, as one loop on the device."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from runkit.backend import DecodingJit
from skipnet.lm.decoding.sampling import sample
from skipnet.lm.decoding.step import KVCache, step
from skipnet.lm.model.decoder import Decoder
from skipnet.transformer.flat import Flat

type AnyArray = Any  # NumPy's on the host, JAX's in the loop.


class SamplingParams(NamedTuple):
    """Arguments of the loop, not constants in it: changing them compiles nothing."""

    thresholds: Float[AnyArray, "slots layers"]
    end_tokens: Int[AnyArray, " ends"]
    max_new_tokens: int
    temperature: float
    top_p: float
    length_penalty: float
    seed: int
    streams: Int[AnyArray, " rows"]
    """Each prompt samples from its own stream, whichever batch it lands in."""
    voting: bool


class GeneratedTokens(NamedTuple):
    """What each row has generated, and the layers that the pass behind each token skipped."""

    tokens: Int[Array, "rows slots"]
    skipped: Bool[Array, "rows slots layers"]
    counts: Int[Array, " rows"]
    outvoted: Bool[Array, " rows"]

    @classmethod
    def empty(cls, rows: int, params: SamplingParams) -> "GeneratedTokens":
        slots, layers = params.thresholds.shape
        tokens, skipped = jnp.zeros((rows, slots), int), jnp.zeros((rows, slots, layers), bool)
        return cls(tokens, skipped, jnp.zeros(rows, int), jnp.zeros(rows, bool))


class DecodeState(NamedTuple):
    generated: GeneratedTokens
    live: Bool[Array, " rows"]
    passes: Int[Array, ""]

    def unfinished(self, until: int) -> Array:
        return self.live.any() & (self.passes < until)


@DecodingJit
def first_token(
    flat: Flat[Decoder],
    states: Float[Array, "rows width"],
    skipped: Bool[Array, "rows layers"],
    live: Bool[Array, " rows"],
    params: SamplingParams,
) -> DecodeState:
    """Choose each row's first token from the states that prefill reached."""
    start = DecodeState(GeneratedTokens.empty(len(states), params), live, jnp.int32(0))
    return _append_token(flat.tree, start, states, skipped, jnp.zeros_like(live), params)


@partial(DecodingJit, donate_argnums=1)
def decode(
    flat: Flat[Decoder], cache: KVCache, state: DecodeState, params: SamplingParams, until: int
) -> tuple[KVCache, DecodeState]:
    """Go on until every row has ended or has `until` tokens. Streaming calls this again."""
    decoder = flat.tree

    def next_token(carry: tuple[KVCache, DecodeState]) -> tuple[KVCache, DecodeState]:
        cache, state = carry
        newest = state.generated.tokens[:, state.passes - 1, None]
        thresholds = params.thresholds[state.passes]
        out = step(decoder, newest, cache, thresholds, state.live, params.voting)
        state = _append_token(decoder, state, out.states[:, 0], out.skipped, out.outvoted, params)
        return out.cache, state

    return jax.lax.while_loop(lambda c: c[1].unfinished(until), next_token, (cache, state))


def _append_token(
    decoder: Decoder,
    state: DecodeState,
    states: Array,
    skipped: Array,
    outvoted: Array,
    params: SamplingParams,
) -> DecodeState:
    generated, live, index = state
    logits = decoder.logits(states)

    def sampled() -> Array:
        key = jax.random.fold_in(jax.random.key(params.seed), index)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, params.streams)
        draw = jax.vmap(sample, (0, 0, None, None))
        return draw(keys, logits, params.temperature, params.top_p)

    choices = jax.lax.cond(params.temperature > 0, sampled, lambda: logits.argmax(-1))
    tokens = decoder.token_of(choices)
    generated = GeneratedTokens(
        generated.tokens.at[:, index].set(tokens),
        generated.skipped.at[:, index].set(skipped),
        generated.counts + live,
        generated.outvoted | outvoted,
    )
    live &= ~jnp.isin(tokens, params.end_tokens) & (index + 1 < params.max_new_tokens)
    return DecodeState(generated, live, index + 1)
