"""Lossless decoding: a skipping model drafts a few tokens, and the full model verifies them.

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
    progress: DecodeState,
    rules: SamplingParams,
    until: int,
) -> tuple[KVCache, DecodeState]:
    """Like `decode`, but a pass gives each row as many tokens as it drafted rightly, plus one."""
    quick, full = drafter.tree, verifier.tree
    rows, offsets = jnp.arange(len(cache.lengths))[:, None], jnp.arange(DRAFTED_TOKENS + 1)

    def unfinished(carry: tuple[KVCache, DecodeState]) -> Array:
        return carry[1].live.any() & (carry[1].passes < until)

    def next_tokens(carry: tuple[KVCache, DecodeState]) -> tuple[KVCache, DecodeState]:
        cache, (written, live, passes) = carry
        counts = written.counts[:, None]
        newest = written.tokens[rows, counts - 1]
        thresholds = rules.thresholds[jnp.minimum(counts.max(), rules.max_new_tokens - 1)]

        def draft(carry: tuple[KVCache, Array], _: None) -> tuple[tuple[KVCache, Array], Array]:
            # Voting makes the drafts cheaper, and cannot change the verified text.
            out = step(quick, carry[1], carry[0], thresholds, live, voting=True)
            tokens = quick.token_of(quick.logits(out.states).argmax(-1))
            return (out.cache, tokens), tokens[:, 0]

        (scratch, _), drafts = jax.lax.scan(draft, (cache, newest), length=DRAFTED_TOKENS)
        read = jnp.concatenate([newest, drafts.T], axis=1)
        rewound = scratch._replace(lengths=cache.lengths)
        out = step(full, read, rewound, jnp.full_like(thresholds, RUN), live)
        tokens = full.token_of(full.logits(out.states).argmax(-1))

        ends = jnp.isin(tokens, rules.end_tokens) | (counts + offsets + 1 >= rules.max_new_tokens)
        gained = live * (
            1 + jnp.cumprod((tokens[:, :-1] == drafts.T) & ~ends[:, :-1], axis=1).sum(1)
        )
        written = written._replace(
            tokens=written.tokens.at[rows, counts + offsets].set(tokens),
            counts=written.counts + gained,
        )
        still_live = live & ~ends[rows[:, 0], gained - 1]
        return out.cache._replace(lengths=cache.lengths + gained), DecodeState(
            written, still_live, passes + 1
        )

    return jax.lax.while_loop(unfinished, next_tokens, (cache, progress))
