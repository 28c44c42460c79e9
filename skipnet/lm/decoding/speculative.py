"""The drafts of speculative decoding. They can change how fast a text comes, but not the text."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from runkit import backend
from skipnet.lm.model.draft_head import DraftHead, look_up
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead

DRAFT_TOKENS = 3


def draft_tokens_for(rows: int) -> int:
    """As many as a pass can check while it is still bound by reading the weights."""
    return max(0, min(DRAFT_TOKENS, backend.current().free_tokens // rows - 1))


def with_drafts(
    embeddings: EmbeddingsAndHead,
    head: DraftHead | None,
    tokens: Int[Array, "rows slots"],
    lengths: Int[Array, " rows"],
    features: Float[Array, "rows width"],
    count: int,
) -> Int[Array, "rows slots"]:
    """`tokens`, with `count` guesses after each row's text. `features` gave its last token.

    With no head, a guess is what followed the same n-gram earlier in the prompt or the text.
    """
    rows = jnp.arange(len(tokens))

    def guess_next(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (tokens, state), ends = carry, lengths + index
        lookup = jax.vmap(look_up)(tokens, ends)
        if head is None:
            return tokens.at[rows, ends].set(lookup.token), state
        guess = head(embeddings, state, tokens[rows, ends - 1], lookup)
        return tokens.at[rows, ends].set(head.likeliest(guess, lookup)), guess.state

    state = features if head is None else head.standardised(features)
    return jax.lax.fori_loop(0, count, guess_next, (tokens, state))[0]
