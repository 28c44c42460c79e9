"""A small network that guesses a decoder's next tokens.

As in EAGLE (Li et al. 2024), it predicts the features that the decoder's output head will read
next, from the last ones and the token that they gave. It has no attention. In its place, it is
shown what followed the text's longest repeated n-gram, and learns when to copy that.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from skipnet.lm.model.controller import unit_sized
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.layers.linear import Linear
from skipnet.transformer.tuning import Tuned

LONGEST_MATCH = 6


class Lookup(NamedTuple):
    token: Int[Array, "..."]
    matched: Int[Array, "..."]
    """The length of the n-gram that `token` followed; 0 where none repeats."""


def look_up(tokens: Int[Array, " slots"], length: Int[Array, ""]) -> Lookup:
    """What last followed the longest n-gram that ends the first `length` tokens."""
    slots = jnp.arange(len(tokens))
    padded = jnp.pad(tokens, (LONGEST_MATCH, 0), constant_values=-1)
    ending = jax.lax.dynamic_slice_in_dim(padded, length, LONGEST_MATCH)
    agrees, matched = slots < length, jnp.zeros_like(slots)
    for back in reversed(range(LONGEST_MATCH)):
        agrees &= padded[back : back + len(tokens)] == ending[back]
        matched += agrees
    matched, slot = jnp.divmod((matched * len(tokens) + slots).max(), len(tokens))
    return Lookup(jnp.where(matched > 0, tokens[slot], 0), matched)


class Guess(NamedTuple):
    state: Float[Array, "rows width"]
    """The next features, standardised."""
    logits: Float[Array, "rows choices"]
    copy_logit: Float[Array, " rows"]
    """Of taking the look-up's token in place of a draw from `logits`."""


class DraftHead(NamedTuple):
    vectors: Tuned
    """Its small arrays. `choices` are the tokens that it can guess without copying."""
    fuse: Linear
    up: Linear
    down: Linear
    head: Linear

    @classmethod
    def of(
        cls,
        arrays: Tuned,
        rows: Float[Array, "choices width"],
        make_linear: Callable[[Array, Array | None], Linear],
    ) -> "DraftHead":
        """From stored arrays, and the decoder's output head at the `choices`."""
        vectors = {name: jnp.asarray(x) for name, x in arrays.items() if name not in cls._fields}
        centred = rows - rows.mean(0)
        head = make_linear(centred * vectors["spread"], (centred * vectors["mean"]).sum(-1))
        fuse, up, down = (make_linear(arrays[name], None) for name in ("fuse", "up", "down"))
        return cls(vectors, fuse, up, down, head)

    def standardised(self, features: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return (features - self.vectors["mean"]) / self.vectors["spread"]

    def __call__(
        self,
        embeddings: EmbeddingsAndHead,
        state: Float[Array, "rows width"],
        token: Int[Array, " rows"],
        lookup: Lookup,
    ) -> Guess:
        """The guess at what follows `token`, which `state` gave."""
        vectors = self.vectors
        embedded = embeddings.embedding.rows(jnp.stack([token, lookup.token], axis=1))
        embedded = unit_sized(embedded - vectors["embedding_mean"])
        offered = embedded[:, 1] * vectors["trust"][lookup.matched, None]
        x = self.fuse(jnp.concatenate([state, embedded[:, 0], offered], axis=1))
        x += vectors["match"][lookup.matched]
        gates, values = jnp.split(self.up(unit_sized(x)), 2, axis=1)
        hidden = jax.nn.silu(gates) * values
        x += self.down(hidden)
        copy_logit = (hidden * vectors["copy"]).sum(1) + vectors["copy_bias"][lookup.matched]
        return Guess(x, self.head(x), jnp.where(lookup.matched > 0, copy_logit, -30))

    def likeliest(self, guess: Guess, lookup: Lookup) -> Int[Array, " rows"]:
        choices, probabilities = self.vectors["choices"], jax.nn.softmax(guess.logits)
        also_drawn = jnp.where(choices == lookup.token[:, None], probabilities, 0).sum(1)
        copies = jnp.exp(guess.copy_logit) + also_drawn > probabilities.max(1)
        return jnp.where(copies, lookup.token, choices[probabilities.argmax(1)])


def untrained_weights(width: int, seed: int) -> Tuned:
    """The arrays that training changes."""
    rng, hidden, lengths = np.random.default_rng(seed), 2 * width, np.arange(LONGEST_MATCH + 1)
    arrays = {
        "fuse": rng.normal(0, 0.5 / math.sqrt(3 * width), (width, 3 * width)),
        "up": rng.normal(0, 1 / math.sqrt(width), (2 * hidden, width)),
        "down": np.zeros((width, hidden)),
        "match": np.zeros((len(lengths), width)),
        "trust": np.sqrt(lengths / LONGEST_MATCH),
        "copy": np.zeros(hidden),
        "copy_bias": 0.7 * lengths - 2.5,
    }
    return {name: array.astype(np.float32) for name, array in arrays.items()}
