"""A batch while it is being generated."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from runkit.stopwatch import Stopwatch
from skipnet.lm.decoding.decode import GeneratedTokens
from skipnet.lm.decoding.prompts import PromptBatch
from skipnet.lm.decoding.results import Generation
from skipnet.transformer.loading.tokenizer import Tokenizer


class TextStream:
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
        """Decode to the end, and return a result for each prompt."""
        while self._advance():
            pass
        # The first two updates hold the prompt's pass and the programs' slow first runs.
        start = 2 if len(self._seconds) > 2 else 0
        rate = (self._totals[-1] - self._totals[start]) / sum(self._seconds[start:])
        return [self._generation(row, rate) for row in np.flatnonzero(self._lengths).tolist()]

    def _advance(self) -> bool:
        with Stopwatch() as watch:
            generated = jax.device_get(next(self._updates, None))
        if generated is not None:
            self._generated: GeneratedTokens = generated
            self._seconds.append(watch.seconds)
            self._totals.append(int(self._generated.counts.sum()))
        return generated is not None

    def _first_row(self) -> Iterator[int]:
        shown = 0
        while shown < self._generated.counts[0] or self._advance():
            fresh = self._generated.tokens[0, shown : self._generated.counts[0]].tolist()
            shown += len(fresh)
            yield from fresh

    def _generation(self, row: int, rate: float) -> Generation:
        tokens = self._generated.tokens[row, : self._generated.counts[row]].tolist()
        return Generation(
            text=self._tokenizer.decode(tokens),
            skipped=np.array(self._generated.skipped[row, : len(tokens)]),
            prompt_tokens=int(self._lengths[row]),
            token_ids=tokens,
            finished=tokens[-1] in self._end_tokens,
            outvoted=bool(self._generated.outvoted[row]),
            tokens_per_second=rate,
        )
