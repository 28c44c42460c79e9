"""From logits to tokens: the repetition penalty, temperature, top-k and top-p, in that order."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.model.decoder import Decoder
from skipnet.lm.settings import SEEDS

type AnyArray = Any  # NumPy's on the host, JAX's in the loop.
_ONE_AS_BITS = 0x3F800000


class SamplingParams(NamedTuple):
    """A value for each row. They are arguments of the programs, so a change compiles nothing."""

    temperature: Float[AnyArray, " rows"]
    top_p: Float[AnyArray, " rows"]
    top_k: Int[AnyArray, " rows"]
    repetition_penalty: Float[AnyArray, " rows"]
    seed: Int[AnyArray, " rows"]
    stream: Int[AnyArray, " rows"]
    prompt_length: Int[AnyArray, " rows"]


def streams_of(prompts: Sequence[Prompt]) -> list[int]:
    """Each prompt's stream of random draws. Other prompts do not move it, and a repeat differs."""
    repeats, streams = Counter[Prompt](), []
    for prompt in prompts:
        tokens = np.array([*prompt.prefix, *prompt.rest, repeats[prompt]], "<i4")
        streams.append(zlib.crc32(tokens.tobytes()) % SEEDS)
        repeats[prompt] += 1
    return streams


def next_tokens(
    decoder: Decoder,
    features: Float[Array, "rows tokens width"],
    text: Int[Array, "rows slots"],
    lengths: Int[Array, "rows tokens"],
    params: SamplingParams,
) -> Int[Array, "rows tokens"]:
    """The token that follows the first `lengths` of each row's `text`.

    A draw depends only on its row's seed and its place in the text. A draft that equals it is
    accepted, so sampling gives the same text with drafts as without.
    """
    logits = decoder.head(features).reshape(lengths.size, -1)

    def adjusted() -> Array:
        each, ends = jax.tree.map(lambda x: x.repeat(lengths.shape[1], 0), params), lengths.ravel()
        texts, vocabulary = text.repeat(lengths.shape[1], 0), decoder.architecture.vocabulary
        known = jnp.where(jnp.arange(text.shape[1]) < ends[:, None], texts, vocabulary)
        seen = jax.vmap(lambda row: jnp.zeros(vocabulary, bool).at[row].set(True))(known)
        penalty = each.repetition_penalty[:, None]
        lowered = jnp.where(logits > 0, logits / penalty, logits * penalty)
        penalised = jnp.where(decoder.of_choices(seen), lowered, logits)
        keys = jax.vmap(_key)(each.seed, ends - each.prompt_length, each.stream)
        drawn = sample(keys, penalised, each.temperature, each.top_p, each.top_k)
        return jnp.where(each.temperature > 0, drawn, penalised.argmax(1))

    plain = ((params.temperature == 0) & (params.repetition_penalty == 1)).all()
    choices = jax.lax.cond(plain, lambda: logits.argmax(1), adjusted)
    return decoder.token_of(choices).reshape(lengths.shape)


def sample(
    keys: PRNGKeyArray,
    logits: Float[Array, "rows choices"],
    temperature: Float[Array, " rows"],
    top_p: Float[Array, " rows"],
    top_k: Int[Array, " rows"],
) -> Int[Array, " rows"]:
    """A draw for each row. A `top_k` of 0 keeps every token."""
    scale = jnp.where(temperature > 0, temperature, 1)[:, None]
    kept = jax.nn.softmax((logits - logits.max(1, keepdims=True)) / scale)
    kept = _likeliest(kept, jnp.ones_like(kept), top_k, top_k > 0)
    kept = _likeliest(kept, kept, top_p * kept.sum(1), top_p < 1)
    return jax.vmap(lambda key, p: jax.random.choice(key, len(p), p=p))(keys, kept)


def _likeliest(probabilities: Array, weights: Array, wanted: Array, applies: Array) -> Array:
    """Zeroes all but the fewest of the likeliest tokens whose `weights` add up to `wanted`.

    Positive floats are ordered as their bits are, so 30 sums find the cut exactly. Sorting the
    vocabulary would take as long as the rest of the step.
    """

    def reaching(bits: Array) -> Array:
        return probabilities >= jax.lax.bitcast_convert_type(bits, jnp.float32)[:, None]

    def try_bit(index: Array, bits: Array) -> Array:
        raised = bits | jnp.int32(1) << (_ONE_AS_BITS.bit_length() - 1 - index)
        enough = jnp.where(reaching(raised), weights, 0).sum(1) >= wanted
        return jnp.where(enough & applies, raised, bits)

    rounds, lowest = applies.any() * _ONE_AS_BITS.bit_length(), jnp.zeros(len(wanted), jnp.int32)
    return jnp.where(reaching(jax.lax.fori_loop(0, rounds, try_bit, lowest)), probabilities, 0)


def _key(seed: Array, index: Array, stream: Array) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), index), stream)
