"""Continuous batching: a row that ends gives its place to the next prompt at once."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from runkit.errors import UserError
from runkit.stopwatch import Stopwatch
from skipnet.lm.decoding.decode import DecodeBatch, GeneratedTokens, decode, first_token
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.prefill import Prefilled
from skipnet.lm.decoding.prompts import SHORTEST_PROMPT, Prompt, batch_of, bucket
from skipnet.lm.decoding.request import FeatureSink, Request
from skipnet.lm.decoding.sampling import SamplingParams, streams_of
from skipnet.lm.decoding.speculative import draft_tokens_for
from skipnet.lm.decoding.step import KVCache, resized
from skipnet.lm.model.draft_head import DraftHead
from skipnet.lm.settings import MAX_DRAFT_TOKENS, DecodeSettings
from skipnet.transformer.flat import Flat
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.policies import Policy

WINDOW = 48
"""The most tokens that a row gets in one call of the device's loop. Between calls, Ctrl-C and
stop strings are noticed."""
RESERVED_TOKENS = 256
"""Attention reads every slot, so the cache holds room for at most this many tokens to come."""
SLOT_STEP = 64


class Drafting(NamedTuple):
    head: DraftHead | None = None
    tokens: int | None = None
    """For each pass. By default, as many as are nearly free at the batch's size."""


@dataclass(eq=False)
class _Admitted:
    """A request whose prompt has been read."""

    request: Request
    thresholds: np.ndarray
    began: tuple[int, float]
    """The scheduler's tokens and seconds of decoding at that time."""
    prefill: tuple[Prefilled, int] | None
    """Its batch and its row there, until its keys and values go into the cache."""
    features: np.ndarray | float = 0


class Scheduler:
    """Decodes up to `rows` requests together, in the order given. Use it from one thread."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        end_tokens: Sequence[int],
        policy: Policy,
        drafting: Drafting,
        rows: int,
        feature_sink: FeatureSink | None = None,
    ) -> None:
        self._engine, self._tokenizer, self._end_tokens = engine, tokenizer, end_tokens
        self._policy, self._drafting, self._capacity = policy, drafting, rows
        self._head, self._feature_sink = Flat.of(drafting.head), feature_sink
        self._waiting: deque[Request] = deque()
        self._ready: deque[_Admitted] = deque()
        self._rows: list[_Admitted | None] = []
        self._cache: KVCache = []
        self._tokens, self._seconds = 0, 0.0
        self._shape: tuple[int, ...] = ()

    @property
    def running(self) -> int:
        return sum(row is not None for row in self._rows)

    @property
    def idle(self) -> bool:
        return not (self.running or self._waiting or self._ready)

    def submit(
        self, prompt: Prompt, settings: DecodeSettings, stream: int | None = None
    ) -> Request:
        """Queue a prompt that `LanguageModel.checked` has passed."""
        if settings.beams > 1:
            raise UserError("beam search cannot share a batch with other requests; drop the beams")
        stream = streams_of([prompt])[0] if stream is None else stream
        self._waiting.append(Request(prompt, settings, stream, self._tokenizer, self._end_tokens))
        return self._waiting[-1]

    def cancel(self, request: Request) -> None:
        """Free the request's row, or take it out of the queue."""
        self._waiting = deque(other for other in self._waiting if other is not request)
        self._ready = deque(other for other in self._ready if other.request is not request)
        self._rows = [None if row and row.request is request else row for row in self._rows]
        self._release_if_idle()

    def step(self, passes: int = 1) -> list[Request]:
        """Read prompts if a row has none to take, or else decode. Returns those that got tokens."""
        if self._waiting and self.running + len(self._ready) < self._capacity:
            advanced = self._prefill()
        else:
            advanced = [] if self.idle else self._decode(passes)
        self._release_if_idle()
        return advanced

    def _release_if_idle(self) -> None:
        if self.idle:
            self._rows, self._cache = [], []

    def _prefill(self) -> list[Request]:
        """Reads a whole batch even if one row is free, since that is far cheaper for each."""
        first = self._waiting[0].prompt

        def alike(request: Request) -> bool:
            sizes = [max(len(p.rest), 2 * SHORTEST_PROMPT) for p in (first, request.prompt)]
            return request.prompt.prefix == first.prefix and max(sizes) <= 2 * min(sizes)

        group = list(itertools.takewhile(alike, itertools.islice(self._waiting, self._capacity)))
        for _ in group:
            self._waiting.popleft()
        rows = 1 if len(group) == 1 else self._capacity
        filled = [*group, *group[:1] * (rows - len(group))]
        tables = [self._engine.thresholds(self._policy, r.settings.max_new_tokens) for r in filled]
        batch = batch_of([request.prompt for request in group], rows)
        text = _texts(filled, bucket(max(request.length for request in group), 4 * SLOT_STEP))
        with Stopwatch() as watch:
            read = self._engine.read(batch, self._policy, np.stack([table[0] for table in tables]))
            last = self._engine.last_states(batch, read)
            first_tokens = first_token(self._engine.without_layers, *last, text, _sampling(filled))
            generated = jax.device_get(first_tokens)
        for row, request in enumerate(group):
            own = _Admitted(request, tables[row], (self._tokens, self._seconds), (read, row))
            if self._deliver(own, generated, row, len(group) / watch.seconds):
                self._ready.append(own)
        return group

    def _decode(self, passes: int) -> list[Request]:
        self._fill_rows()
        active = [(row, own) for row, own in enumerate(self._rows) if own]
        batch, drafts = self._batch(), self._drafting.tokens
        if batch.voting.any():
            drafts = 0  # Drafts would take part in the vote.
        drafts = draft_tokens_for(len(self._rows)) if drafts is None else drafts
        fewest_live = len(active) if self._waiting or self._ready else 1
        # A program's first run is slow even once it is compiled, so it is short and not timed.
        warm, self._shape = self._shape == (shape := (*batch.text.shape, drafts)), shape
        passes = passes if warm else 1
        with Stopwatch() as watch:
            self._cache, generated = decode(
                self._engine.whole, self._head, self._cache, batch, passes, fewest_live, drafts
            )
            generated = jax.device_get(generated)
        tokens = int(generated.counts.sum())
        self._tokens += tokens * warm
        self._seconds += watch.seconds * warm
        for row, own in active:
            timed = self._tokens - own.began[0], self._seconds - own.began[1]
            rate = timed[0] / timed[1] if timed[0] else tokens / watch.seconds
            if not self._deliver(own, generated, row, rate):
                self._rows[row] = None
        return [own.request for _, own in active]

    def _deliver(self, own: _Admitted, generated: GeneratedTokens, row: int, rate: float) -> bool:
        """Returns whether the request goes on."""
        own.request.extend(generated, row, rate)
        features = np.array(generated.features[row, : generated.counts[row]])
        own.features = features[-1]
        if self._feature_sink:
            self._feature_sink(own.request, features)
        return own.request.result is None

    def _fill_rows(self) -> None:
        """A lone request gets a batch of one row, in which drafts pay."""
        alone = len(self._rows) <= 1 and self.running + len(self._ready) == 1
        self._rows += [None] * ((1 if alone else self._capacity) - len(self._rows))
        for row, taken in enumerate(self._rows):
            if taken is None and self._ready:
                self._rows[row] = self._ready.popleft()
        self._fit_cache([own for own in self._rows if own])
        for row, own in enumerate(self._rows):
            if own and own.prefill:
                self._cache = self._engine.with_prompt(self._cache, row, *own.prefill)
                own.prefill = None

    def _fit_cache(self, active: list[_Admitted]) -> None:
        def slots_for(ahead: int) -> int:
            ends = [min(own.request.limit, own.request.length + ahead) for own in active]
            ends += [own.prefill[0].slots for own in active if own.prefill]
            return bucket(max(ends) + MAX_DRAFT_TOKENS + 1, SLOT_STEP)

        rows, wanted = len(self._rows), slots_for(RESERVED_TOKENS)
        if not self._cache:
            self._cache = self._engine.empty_cache(rows, wanted)
        held, _, slots, _ = self._cache[0].keys.shape
        # Each size is another program, so one that is a little too large stays.
        fits = slots_for(WINDOW) <= slots < 2 * wanted
        if held != rows or not fits:
            self._cache = resized(self._cache, rows, slots if fits else wanted, self._engine.mesh)

    def _batch(self) -> DecodeBatch:
        # An empty row repeats another, with a limit of 0.
        spare = next(filter(None, self._rows))
        filled = [own or spare for own in self._rows]
        requests = [own.request for own in filled]
        ends = np.full((len(filled), len(self._end_tokens)), -1, np.int32)
        for row, request in zip(ends, requests, strict=True):
            row[: len(request.end_tokens)] = request.end_tokens
        upcoming = [len(request.tokens) + np.arange(WINDOW) for request in requests]
        return DecodeBatch(
            text=_texts(requests, self._cache[0].keys.shape[2]),
            lengths=np.array([request.length for request in requests], np.int32),
            limits=np.array([own.request.limit if own else 0 for own in self._rows], np.int32),
            features=np.stack([own.features for own in filled]),
            thresholds=np.stack(
                [
                    own.thresholds.take(passes, axis=0, mode="clip")
                    for own, passes in zip(filled, upcoming, strict=True)
                ]
            ),
            end_tokens=ends,
            voting=np.array([request.settings.voting for request in requests]),
            sampling=_sampling(requests),
        )


def _texts(requests: Sequence[Request], slots: int) -> np.ndarray:
    texts = np.zeros((len(requests), slots), np.int32)
    for row, request in zip(texts, requests, strict=True):
        row[: request.length] = [*request.prompt.prefix, *request.prompt.rest, *request.tokens]
    return texts


def _sampling(requests: Sequence[Request]) -> SamplingParams:
    def setting(name: str, dtype: type) -> np.ndarray:
        return np.array([getattr(request.settings, name) for request in requests], dtype)

    return SamplingParams(
        temperature=setting("temperature", np.float32),
        top_p=setting("top_p", np.float32),
        top_k=setting("top_k", np.int32),
        repetition_penalty=setting("repetition_penalty", np.float32),
        seed=np.array([request.seed for request in requests], np.int32),
        stream=np.array([request.stream for request in requests], np.int32),
        prompt_length=np.array([request.prompt.length for request in requests], np.int32),
    )
