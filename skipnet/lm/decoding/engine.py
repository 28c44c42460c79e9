"""Runs batches of tokens through a decoder on the devices."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from runkit.errors import UserError
from runkit.storage.traces import traced_once
from skipnet.lm.decoding.prefill import Prefilled, grouped, last_states, prefill
from skipnet.lm.decoding.prompts import Prompt, PromptBatch, batch_of
from skipnet.lm.decoding.step import KVCache, with_prompt
from skipnet.lm.model.decoder import Decoder, Shortlist
from skipnet.lm.model.draft_head import DraftHead
from skipnet.lm.model.teacher_forcing import decoded_states
from skipnet.settings import Precision
from skipnet.transformer.flat import Flat
from skipnet.transformer.layers.attention import KeysValues
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.policies import (
    RUN,
    SKIP,
    FixedLayers,
    Policy,
    removed_layers,
    threshold_table,
)
from skipnet.transformer.precision import cache_dtype, linear_in
from skipnet.transformer.sharding import CACHE_AXES, sharding_of
from skipnet.transformer.tuning import Tuned

PREFIXES_KEPT = 8


class Engine:
    """Works on tokens. It keeps the keys and values of the latest shared prefixes."""

    def __init__(self, decoder: Decoder, mesh: Mesh, precision: Precision = "float32") -> None:
        self.decoder, self.mesh, self.precision = decoder, mesh, precision
        self.architecture = decoder.architecture
        self.whole, self._embeddings = Flat.of(decoder), Flat.of(decoder.embeddings)
        self.without_layers = Flat.of(decoder._replace(layers=[]))
        self._groups = grouped(decoder.layers)
        self._prefill = functools.partial(prefill, mesh, self._embeddings, self._groups)
        read_prefix = functools.partial(_read_prefix, self._prefill, len(decoder.layers))
        self._prefix = functools.lru_cache(PREFIXES_KEPT)(read_prefix)

    def restricted_to(self, tokens: Sequence[int]) -> "Engine":
        """An engine whose head holds only these tokens."""
        chosen = jnp.array(sorted(set(tokens)))
        head = linear_in(self.precision, "head", self.decoder.embeddings.output.rows(chosen), None)
        decoder = self.decoder._replace(shortlist=Shortlist(chosen, head))
        return Engine(decoder, self.mesh, self.precision)

    def draft_head(self, arrays: Tuned) -> DraftHead:
        """From stored arrays, in this engine's precision."""
        return _draft_head(self._embeddings, arrays, self.precision)

    def read(
        self,
        batch: PromptBatch,
        policy: Policy,
        thresholds: Float[np.ndarray, "rows layers"] | None = None,
    ) -> Prefilled:
        """`thresholds` stand in for those that `policy` gives a text of one token."""
        if thresholds is None:
            thresholds = self.thresholds(policy, 1).repeat(len(batch.tokens), 0)
        return self._prefill(batch, thresholds, self._prefix(batch.prefix, removed_layers(policy)))

    def last_states(
        self, batch: PromptBatch, read: Prefilled
    ) -> tuple[Float[Array, "rows width"], Bool[Array, "rows layers"]]:
        """The state at each prompt's last token, and the layers that the prompt skipped."""
        return _last(read.states, batch.lengths, read.skipped)

    def teacher_forced(self, tokens: Sequence[int], policy: Policy) -> Float[Array, "padded width"]:
        """The states that decoding would reach if the first token were its prompt, and it wrote
        the others."""
        padded = batch_of([Prompt((), tuple(tokens))]).tokens
        thresholds = np.full((padded.size, self.architecture.layers), SKIP, np.float32)
        thresholds[: len(tokens)] = self.thresholds(policy, len(tokens))
        return decoded_states(self.decoder, padded, thresholds)[0]

    def label_logits(
        self, batch: PromptBatch, policy: Policy, labels: Sequence[int]
    ) -> tuple[Float[Array, "rows labels"], Bool[Array, "rows layers"]]:
        """The next token's logits for `labels` alone, so the output head is never run whole."""
        states, skipped = self.last_states(batch, self.read(batch, policy))
        return _label_logits(self._embeddings, states, np.array(labels)), skipped

    def log_probabilities(self, states: Float[Array, "tokens width"]) -> Array:
        return _log_probabilities(self._embeddings, states)

    def thresholds(self, policy: Policy, passes: int) -> np.ndarray:
        table = threshold_table(policy, passes, self.architecture.layers)
        if self.decoder.layers[0].controller is None and ((table >= 0) & (table < RUN)).any():
            raise UserError("this model has no trained controllers; choose another skip policy")
        return table

    def empty_cache(self, rows: int, slots: int) -> KVCache:
        a = self.architecture
        shape = rows, a.kv_heads, slots, a.head_width
        sharding = sharding_of(self.mesh, shape, CACHE_AXES)
        return _zeros(a.layers, shape, cache_dtype(self.precision), sharding)

    def with_prompt(self, cache: KVCache, row: int, read: Prefilled, source: int) -> KVCache:
        """`cache`, whose `row` now holds the prompt that was row `source` of a prefill."""
        return with_prompt(cache, row, read.prefix, read.start, read.own, source, self.mesh)


def _read_prefix(
    read: Callable, layers: int, tokens: tuple[int, ...], removed: tuple[int, ...]
) -> list[KeysValues] | None:
    thresholds = threshold_table(FixedLayers(removed), 1, layers)
    return read(batch_of([Prompt((), tokens)]), thresholds, None).own if tokens else None


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _zeros(
    layers: int, shape: tuple[int, ...], dtype: type, sharding: jax.NamedSharding
) -> KVCache:
    zeros = jnp.zeros(shape, dtype)
    return jax.lax.with_sharding_constraint([KeysValues(zeros, zeros)] * layers, sharding)


@functools.partial(jax.jit, static_argnums=2)
def _draft_head(flat: Flat[EmbeddingsAndHead], arrays: Tuned, precision: Precision) -> DraftHead:
    rows = flat.tree.output.rows(arrays["choices"])
    return DraftHead.of(arrays, rows, functools.partial(linear_in, precision, "draft"))


@jax.jit
@traced_once
def _last(states: Array, lengths: Array, skipped: list[Array]) -> tuple[Array, Array]:
    return last_states(states, lengths), jnp.stack(skipped, axis=1)


@jax.jit
@traced_once
def _label_logits(flat: Flat[EmbeddingsAndHead], states: Array, labels: Array) -> Array:
    tree = flat.tree
    return jnp.dot(tree.features(states), tree.output.rows(labels).T, precision="highest")


@jax.jit
def _log_probabilities(flat: Flat[EmbeddingsAndHead], states: Array) -> Array:
    return jax.nn.log_softmax(flat.tree.logits(states))
