"""Speculative decoding: a skipping model drafts a few tokens, and the full model verifies them.

The two share one cache. The verifier overwrites the draft's slots, so the past is always its own.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from runkit.backend import DecodingJit
from skipnet.lm.decoding.decode import DecodeState, SamplingParams
from skipnet.lm.decoding.step import KVCache, step
from skipnet.lm.model.decoder import Decoder
from skipnet.transformer.flat import Flat
from skipnet.transformer.policies import RUN

DRAFTED_TOKENS = 3


@partial(DecodingJit, donate_argnums=2)
def draft_and_verify(
    drafter: Flat[Decoder],
    verifier: Flat[Decoder],
    cache: KVCache,
    state: DecodeState,
    params: SamplingParams,
    until: int,
) -> tuple[KVCache, DecodeState]:
    """Like `decode`, but a pass gives each row as many tokens as it drafted rightly, plus one."""
    draft_model, full = drafter.tree, verifier.tree
    rows, offsets = jnp.arange(len(cache.lengths))[:, None], jnp.arange(DRAFTED_TOKENS + 1)

    def next_tokens(carry: tuple[KVCache, DecodeState]) -> tuple[KVCache, DecodeState]:
        cache, (generated, live, passes) = carry
        counts = generated.counts[:, None]
        newest = generated.tokens[rows, counts - 1]
        thresholds = params.thresholds[jnp.minimum(counts.max(), params.max_new_tokens - 1)]

        def draft(carry: tuple[KVCache, Array], _: None) -> tuple[tuple[KVCache, Array], Array]:
            # Voting makes the drafts cheaper, and cannot change the verified text.
            out = step(draft_model, carry[1], carry[0], thresholds, live, voting=True)
            tokens = draft_model.token_of(draft_model.logits(out.states).argmax(-1))
            return (out.cache, tokens), tokens[:, 0]

        (scratch, _), drafts = jax.lax.scan(draft, (cache, newest), length=DRAFTED_TOKENS)
        read = jnp.concatenate([newest, drafts.T], axis=1)
        rewound = scratch._replace(lengths=cache.lengths)
        out = step(full, read, rewound, jnp.full_like(thresholds, RUN), live)
        tokens = full.token_of(full.logits(out.states).argmax(-1))

        ended = jnp.isin(tokens, params.end_tokens) | (
            counts + offsets + 1 >= params.max_new_tokens
        )
        accepted = jnp.cumprod((tokens[:, :-1] == drafts.T) & ~ended[:, :-1], axis=1).sum(1)
        gained = live * (1 + accepted)
        longer = generated.tokens.at[rows, counts + offsets].set(tokens)
        generated = generated._replace(tokens=longer, counts=generated.counts + gained)
        still_live = live & ~ended[rows[:, 0], gained - 1]
        cache = out.cache._replace(lengths=cache.lengths + gained)
        return cache, DecodeState(generated, still_live, passes + 1)

    return jax.lax.while_loop(lambda c: c[1].unfinished(until), next_tokens, (cache, state))
