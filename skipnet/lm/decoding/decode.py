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
    def nothing(cls, rows: int, rules: SamplingParams) -> "GeneratedTokens":
        slots, layers = rules.thresholds.shape
        tokens, skipped = jnp.zeros((rows, slots), int), jnp.zeros((rows, slots, layers), bool)
        return cls(tokens, skipped, jnp.zeros(rows, int), jnp.zeros(rows, bool))


class DecodeState(NamedTuple):
    written: GeneratedTokens
    live: Bool[Array, " rows"]
    passes: Int[Array, ""]


@DecodingJit
def first_token(
    flat: Flat[Decoder],
    states: Float[Array, "rows width"],
    skipped: Bool[Array, "rows layers"],
    live: Bool[Array, " rows"],
    rules: SamplingParams,
) -> DecodeState:
    start = DecodeState(GeneratedTokens.nothing(len(states), rules), live, jnp.int32(0))
    return _write(flat.tree, start, states, skipped, jnp.zeros_like(live), rules)


@partial(DecodingJit, donate_argnums=1)
def decode(
    flat: Flat[Decoder], cache: KVCache, progress: DecodeState, rules: SamplingParams, until: int
) -> tuple[KVCache, DecodeState]:
    """Go on until every row has ended or has `until` tokens. Streaming calls this again."""
    decoder = flat.tree

    def unfinished(carry: tuple[KVCache, DecodeState]) -> Array:
        return carry[1].live.any() & (carry[1].passes < until)

    def next_token(carry: tuple[KVCache, DecodeState]) -> tuple[KVCache, DecodeState]:
        cache, progress = carry
        newest = progress.written.tokens[:, progress.passes - 1, None]
        thresholds = rules.thresholds[progress.passes]
        out = step(decoder, newest, cache, thresholds, progress.live, rules.voting)
        return out.cache, _write(
            decoder, progress, out.states[:, 0], out.skipped, out.outvoted, rules
        )

    return jax.lax.while_loop(unfinished, next_token, (cache, progress))


def _write(
    decoder: Decoder,
    progress: DecodeState,
    states: Array,
    skipped: Array,
    outvoted: Array,
    rules: SamplingParams,
) -> DecodeState:
    written, live, index = progress

    logits = decoder.logits(states)

    def sampled() -> Array:
        key = jax.random.fold_in(jax.random.key(rules.seed), index)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rules.streams)
        draw = jax.vmap(sample, (0, 0, None, None))
        return draw(keys, logits, rules.temperature, rules.top_p)

    tokens = decoder.token_of(
        jax.lax.cond(rules.temperature > 0, sampled, lambda: logits.argmax(-1))
    )
    written = GeneratedTokens(
        written.tokens.at[:, index].set(tokens),
        written.skipped.at[:, index].set(skipped),
        written.counts + live,
        written.outvoted | outvoted,
    )
    live &= ~jnp.isin(tokens, rules.end_tokens) & (index + 1 < rules.max_new_tokens)
    return DecodeState(written, live, index + 1)
