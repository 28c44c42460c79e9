"""Runs batches of tokens through a decoder on the devices."""

import functools
import secrets
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from runkit.errors import UserError
from skipnet.lm.decoding.beams import beam_search
from skipnet.lm.decoding.decode import GeneratedTokens, SamplingParams, decode, first_token
from skipnet.lm.decoding.prefill import Prefilled, grouped, last_states, prefill
from skipnet.lm.decoding.prompts import Prompt, PromptBatch, batch_of, bucket
from skipnet.lm.decoding.speculative import DRAFTED_TOKENS, draft_and_verify
from skipnet.lm.decoding.step import KVCache, open_cache
from skipnet.lm.model.decoder import Decoder, Shortlist
from skipnet.lm.model.teacher_forcing import decoded_states
from skipnet.lm.settings import SEEDS, DecodeSettings
from skipnet.settings import Precision
from skipnet.transformer.flat import Flat
from skipnet.transformer.layers.attention import KeysValues
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.policies import RUN, SKIP, NoSkipping, Policy, threshold_table
from skipnet.transformer.precision import cache_dtype, linear_in

PREFIXES_KEPT = 8
SMALLEST_CACHE = 32
_NO_TOKEN = -1


class Engine:
    """Works on tokens. It keeps the keys and values of the latest shared prefixes."""

    def __init__(self, decoder: Decoder, mesh: Mesh, precision: Precision = "float32") -> None:
        self.decoder, self.mesh, self.precision = decoder, mesh, precision
        self.architecture = decoder.architecture
        self._whole, self._embeddings = Flat.of(decoder), Flat.of(decoder.embeddings)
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

    def read(self, batch: PromptBatch, policy: Policy) -> Prefilled:
        return self._read(batch, self._thresholds(policy, 1))

    def teacher_forced(self, tokens: Sequence[int], policy: Policy) -> Float[Array, "padded width"]:
        """The states that decoding would reach if the first token were its prompt, and it wrote
        the others."""
        padded = batch_of([Prompt((), tuple(tokens))]).tokens
        thresholds = np.full((padded.size, self.architecture.layers), SKIP, np.float32)
        thresholds[: len(tokens)] = self._thresholds(policy, len(tokens))
        return decoded_states(self.decoder, padded, thresholds)[0]

    def label_logits(
        self, batch: PromptBatch, policy: Policy, labels: Sequence[int]
    ) -> tuple[Float[Array, "rows labels"], Bool[Array, "rows layers"]]:
        """The next token's logits for `labels` alone, so the output head is never run whole."""
        read = self.read(batch, policy)
        states, skipped = _last(read.states, batch.lengths, read.skipped)
        return _label_logits(self._embeddings, states, np.array(labels)), skipped

    def log_probabilities(self, states: Float[Array, "tokens width"]) -> Array:
        return _log_probabilities(self._embeddings, states)

    def generate(
        self,
        batch: PromptBatch,
        policy: Policy,
        settings: DecodeSettings,
        end_tokens: Sequence[int],
        streams: Sequence[int],
        tokens_per_yield: int,
        verifier: "Engine | None" = None,
    ) -> Iterator[GeneratedTokens]:
        """Yields all that is written: after each of the first two tokens, and then as asked."""
        (rows, width), new = batch.tokens.shape, settings.max_new_tokens
        prefix = bucket(len(batch.prefix) + 1, 8)
        slots = bucket(prefix + width + new + DRAFTED_TOKENS, SMALLEST_CACHE)
        thresholds = self._thresholds(policy, new)
        stops = [_NO_TOKEN if settings.ignore_end else token for token in end_tokens]
        params = SamplingParams(
            np.pad(thresholds, [(0, slots - new), (0, 0)]),
            np.array(stops, np.int32),
            new,
            settings.temperature,
            settings.top_p,
            settings.length_penalty,
            secrets.randbelow(SEEDS) if settings.seed is None else settings.seed,
            np.resize(np.array(streams, np.int32), rows),
            settings.voting,
        )
        reader = verifier or self
        read = verifier.read(batch, NoSkipping()) if verifier else self._read(batch, thresholds[:1])
        start = *_last(read.states, batch.lengths, read.skipped), batch.lengths > 0, params
        if settings.beams > 1:
            cache = self._cache(batch, read, slots)
            yield beam_search(self._whole, cache, *start, beams=settings.beams)
            return

        state = first_token(reader._whole, *start)
        yield state.generated
        if new == 1:
            return
        cache, until = reader._cache(batch, read, slots), 2
        loop = functools.partial(decode, self._whole)
        if verifier:
            loop = functools.partial(draft_and_verify, self._whole, verifier._whole)
        while np.asarray(state.live).any():
            cache, state = loop(cache, state, params, until)
            until += tokens_per_yield
            yield state.generated

    def _thresholds(self, policy: Policy, passes: int) -> np.ndarray:
        table = threshold_table(policy, passes, self.architecture.layers)
        if self.decoder.layers[0].controller is None and ((table >= 0) & (table < RUN)).any():
            raise UserError("this model has no trained controllers; choose another skip policy")
        return table

    def _read(self, batch: PromptBatch, thresholds: np.ndarray) -> Prefilled:
        return self._prefill(batch, thresholds, self._prefix(batch.prefix))

    def _cache(self, batch: PromptBatch, read: Prefilled, slots: int) -> KVCache:
        prefix, start = self._prefix(batch.prefix), len(batch.prefix)
        dtype = cache_dtype(self.precision)
        return _open_cache(prefix, start, read.own, batch.lengths, slots, dtype, self.mesh)


def _read_prefix(read: Callable, layers: int, tokens: tuple[int, ...]) -> list[KeysValues] | None:
    dense = threshold_table(NoSkipping(), 1, layers)
    return read(batch_of([Prompt((), tokens)]), dense, None).own if tokens else None


_open_cache = jax.jit(open_cache, static_argnames=("slots", "dtype", "mesh"))


@jax.jit
def _last(states: Array, lengths: Array, skipped: list[Array]) -> tuple[Array, Array]:
    return last_states(states, lengths), jnp.stack(skipped, axis=1)


@jax.jit
def _label_logits(flat: Flat[EmbeddingsAndHead], states: Array, labels: Array) -> Array:
    tree = flat.tree
    return jnp.dot(tree.features(states), tree.output.rows(labels).T, precision="highest")


@jax.jit
def _log_probabilities(flat: Flat[EmbeddingsAndHead], states: Array) -> Array:
    return jax.nn.log_softmax(flat.tree.logits(states))
