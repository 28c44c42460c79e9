"""A batch while it is being written."""

import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from skipnet.lm.decoding.decode import GeneratedTokens
from skipnet.lm.decoding.prompts import PromptBatch
from skipnet.lm.decoding.results import Generation
from skipnet.transformer.loading.tokenizer import Tokenizer


class Writing:
    """Iterating gives the first row's text in pieces. `finish` gives every row's result."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        end_tokens: Sequence[int],
        batch: PromptBatch,
        updates: Iterator[GeneratedTokens],
    ) -> None:
        self._tokenizer, self._end_tokens, self._lengths = tokenizer, end_tokens, batch.lengths
        self._updates = updates
        self._seconds: list[float] = []
        self._totals = [0]
        self._advance()
        self._pieces = tokenizer.decode_stream(self._first_row())

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def finish(self) -> list[Generation]:
        while self._advance():
            pass
        # The first two updates hold the prompt's pass and any compiling.
        start = 2 if len(self._seconds) > 2 else 0
        pace = (self._totals[-1] - self._totals[start]) / sum(self._seconds[start:])
        return [self._generation(row, pace) for row in np.flatnonzero(self._lengths).tolist()]

    def _advance(self) -> bool:
        began = time.perf_counter()
        if (written := next(self._updates, None)) is not None:
            self._written: GeneratedTokens = jax.device_get(written)
            self._seconds.append(time.perf_counter() - began)
            self._totals.append(int(self._written.counts.sum()))
        return written is not None

    def _first_row(self) -> Iterator[int]:
        shown = 0
        while shown < self._written.counts[0] or self._advance():
            fresh = self._written.tokens[0, shown : self._written.counts[0]].tolist()
            shown += len(fresh)
            yield from fresh

    def _generation(self, row: int, pace: float) -> Generation:
        tokens = self._written.tokens[row, : self._written.counts[row]].tolist()
        return Generation(
            text=self._tokenizer.decode(tokens),
            skipped=np.array(self._written.skipped[row, : len(tokens)]),
            prompt_tokens=int(self._lengths[row]),
            token_ids=tokens,
            finished=tokens[-1] in self._end_tokens,
            outvoted=bool(self._written.outvoted[row]),
            tokens_per_second=pace,
        )
