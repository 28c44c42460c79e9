"""Beam search, as one loop on the device. A prompt's beams are neighbouring rows of the batch."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from runkit.backend import DecodingJit
from runkit.stopwatch import Stopwatch
from skipnet.lm.decoding.decode import GeneratedTokens
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.prompts import PromptBatch, bucket
from skipnet.lm.decoding.request import Request
from skipnet.lm.decoding.sampling import AnyArray
from skipnet.lm.decoding.step import KVCache, step
from skipnet.lm.model.decoder import Decoder
from skipnet.transformer.flat import Flat
from skipnet.transformer.policies import Policy


def search(engine: Engine, policy: Policy, batch: PromptBatch, requests: Sequence[Request]) -> None:
    """Finish the requests, which are `batch`'s rows and have the same settings."""
    settings, (rows, width) = requests[0].settings, batch.tokens.shape
    new = settings.max_new_tokens
    slots = bucket(bucket(len(batch.prefix) + 1, 8) + width + new, 32)
    thresholds = np.pad(engine.thresholds(policy, new), [(0, slots - new), (0, 0)])
    params = _BeamParams(
        thresholds,
        len(batch.prefix) + batch.lengths,
        np.array(requests[0].end_tokens, np.int32),
        new,
        settings.length_penalty,
        settings.voting,
    )
    with Stopwatch() as watch:
        read = engine.read(batch, policy, thresholds[:1].repeat(rows, 0))
        cache = engine.empty_cache(rows, slots)
        for row in range(len(requests)):
            cache = engine.with_prompt(cache, row, read, row)
        start = *engine.last_states(batch, read), batch.lengths > 0
        best = jax.device_get(_beam_search(engine.whole, cache, *start, params, settings.beams))
    generated = GeneratedTokens(features=None, passes=best.counts, **best._asdict())
    for row, request in enumerate(requests):
        request.extend(generated, row, int(best.counts.sum()) / watch.seconds)


class _BeamParams(NamedTuple):
    thresholds: Float[AnyArray, "slots layers"]
    prompt_lengths: Int[AnyArray, " prompts"]
    end_tokens: Int[AnyArray, " ends"]
    max_new_tokens: int
    length_penalty: float
    voting: bool


class _Texts(NamedTuple):
    tokens: Int[Array, "rows slots"]
    skipped: Bool[Array, "rows slots layers"]
    counts: Int[Array, " rows"]
    outvoted: Bool[Array, " rows"]

    @classmethod
    def empty(cls, rows: int, params: _BeamParams) -> "_Texts":
        slots, layers = params.thresholds.shape
        tokens, skipped = jnp.zeros((rows, slots), int), jnp.zeros((rows, slots, layers), bool)
        return cls(tokens, skipped, jnp.zeros(rows, int), jnp.zeros(rows, bool))


class _Search(NamedTuple):
    cache: KVCache
    running: _Texts
    log_probabilities: Float[Array, "prompts beams"]
    best: _Texts
    """Each prompt's best finished text."""
    finished_scores: Float[Array, "prompts beams"]
    live: Bool[Array, " prompts"]
    passes: Int[Array, ""]


@partial(DecodingJit, static_argnames="beams")
def _beam_search(
    flat: Flat[Decoder],
    cache: KVCache,
    states: Float[Array, "prompts width"],
    skipped: Bool[Array, "prompts layers"],
    live: Bool[Array, " prompts"],
    params: _BeamParams,
    beams: int,
) -> _Texts:
    """A prompt ends, as in transformers, once no beam scores above its `beams` finished texts."""
    decoder, prompts = flat.tree, len(states)
    cache, states, skipped = jax.tree.map(lambda x: x.repeat(beams, 0), (cache, states, skipped))
    nothing = jnp.full((prompts, beams), -jnp.inf)
    running, best = (_Texts.empty(n, params) for n in (prompts * beams, prompts))
    start = _Search(cache, running, nothing.at[:, 0].set(0), best, nothing, live, jnp.int32(0))

    def next_tokens(search: _Search) -> _Search:
        newest = search.running.tokens[:, search.passes - 1, None]
        thresholds, live = params.thresholds[search.passes], search.live.repeat(beams)
        positions = params.prompt_lengths.repeat(beams)[:, None] + search.passes - 1
        out = step(decoder, newest, positions, search.cache, thresholds, live, params.voting)
        running = search.running._replace(outvoted=search.running.outvoted | out.outvoted)
        search = search._replace(cache=out.cache, running=running)
        return _extend(decoder, search, out.states[:, 0], out.skipped[:, 0], params)

    search = _extend(decoder, start, states, skipped, params)
    search = jax.lax.while_loop(lambda search: search.live.any(), next_tokens, search)
    return search.best._replace(outvoted=search.running.outvoted.reshape(prompts, -1).any(1))


def _extend(
    decoder: Decoder, search: _Search, states: Array, skipped: Array, params: _BeamParams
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

    def grown(candidates: Int[Array, "prompts chosen"]) -> tuple[_Texts, Array]:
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
