"""Beam search, as one loop on the device. A prompt's beams are neighbouring rows of the batch."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from runkit.backend import DecodingJit
from skipnet.lm.decoding.decode import GeneratedTokens, SamplingParams
from skipnet.lm.decoding.step import KVCache, step
from skipnet.lm.model.decoder import Decoder
from skipnet.transformer.flat import Flat


class _Search(NamedTuple):
    cache: KVCache
    running: GeneratedTokens
    log_probabilities: Float[Array, "prompts beams"]
    best: GeneratedTokens
    """Each prompt's best finished text."""
    finished_scores: Float[Array, "prompts beams"]
    live: Bool[Array, " prompts"]
    passes: Int[Array, ""]


@partial(DecodingJit, static_argnames="beams")
def beam_search(
    flat: Flat[Decoder],
    cache: KVCache,
    states: Float[Array, "prompts width"],
    skipped: Bool[Array, "prompts layers"],
    live: Bool[Array, " prompts"],
    params: SamplingParams,
    beams: int,
) -> GeneratedTokens:
    """A prompt ends, as in transformers, once no beam scores above its `beams` finished texts."""
    decoder, prompts = flat.tree, len(states)
    cache, states, skipped = jax.tree.map(lambda x: x.repeat(beams, 0), (cache, states, skipped))
    nothing = jnp.full((prompts, beams), -jnp.inf)
    running, best = (GeneratedTokens.empty(n, params) for n in (prompts * beams, prompts))
    start = _Search(cache, running, nothing.at[:, 0].set(0), best, nothing, live, jnp.int32(0))

    def next_tokens(search: _Search) -> _Search:
        newest = search.running.tokens[:, search.passes - 1, None]
        thresholds, live = params.thresholds[search.passes], search.live.repeat(beams)
        out = step(decoder, newest, search.cache, thresholds, live, params.voting)
        running = search.running._replace(outvoted=search.running.outvoted | out.outvoted)
        search = search._replace(cache=out.cache, running=running)
        return _extend(decoder, search, out.states[:, 0], out.skipped, params)

    search = _extend(decoder, start, states, skipped, params)
    search = jax.lax.while_loop(lambda search: search.live.any(), next_tokens, search)
    return search.best._replace(outvoted=search.running.outvoted.reshape(prompts, -1).any(1))


def _extend(
    decoder: Decoder, search: _Search, states: Array, skipped: Array, params: SamplingParams
) -> _Search:
    (prompts, beams), index = search.log_probabilities.shape, search.passes
    logits = decoder.logits(states)
    totals = search.log_probabilities.reshape(-1, 1) + jax.nn.log_softmax(logits)
    # Enough candidates that `beams` of them go on, even if every beam proposes to end.
    wanted = beams * min(1 + len(params.end_tokens), logits.shape[-1])
    totals, choices = jax.lax.top_k(totals.reshape(prompts, -1), wanted)
    parents, choices = jnp.divmod(choices, logits.shape[-1])
    tokens = decoder.token_of(choices)
    parents += beams * jnp.arange(prompts)[:, None]
    ended = jnp.isin(tokens, params.end_tokens) | (index + 1 == params.max_new_tokens)
    running = search.running._replace(skipped=search.running.skipped.at[:, index].set(skipped))

    def grown(candidates: Int[Array, "prompts chosen"]) -> tuple[GeneratedTokens, Array]:
        rows, last = (jnp.take_along_axis(x, candidates, 1).ravel() for x in (parents, tokens))
        text = jax.tree.map(lambda x: x[rows], running)
        longer = text.tokens.at[:, index].set(last)
        return text._replace(tokens=longer, counts=text.counts + 1), rows

    length = (index + 1) ** params.length_penalty
    scores = jnp.where(ended & search.live[:, None], totals / length, -jnp.inf)[:, :beams]
    improved = scores.max(1) > search.finished_scores[:, 0]
    leader, _ = grown(scores.argmax(1)[:, None])
    best = jax.tree.map(partial(jax.vmap(jnp.where), improved), leader, search.best)
    finished, _ = jax.lax.top_k(jnp.concatenate([search.finished_scores, scores], axis=1), beams)

    log_probabilities, continued = jax.lax.top_k(jnp.where(ended, -jnp.inf, totals), beams)
    running, rows = grown(continued)
    live = search.live & (log_probabilities[:, 0] / length > finished[:, -1])
    cache = jax.tree.map(lambda x: x[rows], search.cache)
    return _Search(cache, running, log_probabilities, best, finished, live, index + 1)
