"""Examples packed into rows of one length. A row holds one shared prefix."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from runkit.training.epochs import shuffled
from skipnet.lm.decoding.prompts import Prompt, bucket
from skipnet.lm.model.teacher_forcing import Rows
from skipnet.transformer.layers.attention import SHARED

PADDING = -1
ROW_TOKENS = 256, 1024
OPEN_ROWS = 8


class Encoded(NamedTuple):
    prompt: Prompt
    answer: tuple[int, ...]
    """With the end-of-text token, which is predicted but never read."""

    @property
    def length(self) -> int:
        return self.prompt.length + len(self.answer) - 1


class Packed(NamedTuple):
    """The head is a vocabulary wide, so it runs only on the states that predict an answer."""

    rows: Rows
    predictors: Int[Array, "rows answers"]
    targets: Int[Array, "rows answers"]
    counted: Bool[Array, "rows answers"]

    def cross_entropy(self, predicted: Float[Array, "rows answers vocabulary"]) -> Array:
        """Of each answer token, from log-probabilities."""
        return -jnp.take_along_axis(predicted, self.targets[..., None], axis=2)[..., 0]

    def mean(self, values: Float[Array, "rows answers"]) -> Float[Array, ""]:
        """By row first, so that the result does not depend on how rows are spread over devices."""
        return values.mean(1, where=self.counted).mean()


def row_length(examples: Sequence[Encoded]) -> int:
    return int(np.clip(bucket(max(example.length for example in examples), 64), *ROW_TOKENS))


class Packer:
    """An endless, seeded sequence of rows that passes over every example in each epoch."""

    def __init__(
        self, examples: Sequence[Encoded], tokens: int, seed: int, answers: int | None = None
    ) -> None:
        self._examples, self.tokens, self._seed = examples, tokens, seed
        answered = [len(example.answer) for example in examples]
        usual = tokens * sum(answered) / sum(e.length - len(e.prompt.prefix) for e in examples)
        self.answers = min(tokens, bucket(max(answers or int(1.15 * usual), *answered), 8))
        self._plan = self._first_fit()
        self.rows_per_epoch = len(self._plan)

    def rows(self, indices: Iterable[int]) -> Packed:
        rows = [self._row(self._plan[shuffled(len(self._plan), self._seed, i)]) for i in indices]
        return jax.tree.map(lambda *parts: np.stack(parts), *rows)

    def first_rows(self, tokens: float) -> list[Packed]:
        """One at a time, until they hold `tokens` or the epoch ends."""
        count = math.ceil(min(self.rows_per_epoch, tokens / self.tokens))
        return [self.rows([index]) for index in range(count)]

    def _first_fit(self) -> list[list[Encoded]]:
        by_prefix: dict[tuple[int, ...], list[list[Encoded]]] = defaultdict(list)
        for example in self._examples:
            rows = by_prefix[example.prompt.prefix]
            fitting = (row for row in rows[-OPEN_ROWS:] if self._fits([*row, example]))
            if (row := next(fitting, None)) is None:
                rows.append(row := [])
            row.append(example)
        return [row for rows in by_prefix.values() for row in rows]

    def _fits(self, row: list[Encoded]) -> bool:
        tokens = sum(e.length for e in row) - (len(row) - 1) * len(row[0].prompt.prefix)
        return tokens <= self.tokens and sum(len(e.answer) for e in row) <= self.answers

    def _row(self, examples: list[Encoded]) -> Packed:
        shared = len(examples[0].prompt.prefix)
        tokens, segments = list(examples[0].prompt.prefix), [SHARED] * shared
        positions, deciders = list(range(shared)), list(range(shared))
        predictors: list[int] = []
        targets: list[int] = []
        for segment, (prompt, answer) in enumerate(examples, SHARED + 1):
            read = [*prompt.rest, *answer[:-1]]
            last_of_prompt = len(tokens) + len(prompt.rest) - 1
            deciders += [max(len(tokens) + i, last_of_prompt) for i in range(len(read))]
            tokens += read
            positions += range(shared, shared + len(read))
            segments += [segment] * len(read)
            predictors += range(last_of_prompt, len(tokens))
            targets += answer

        def padded(values: list[int], length: int = self.tokens, fill: int = 0) -> Any:
            return np.array(values + [fill] * (length - len(values)), np.int32)

        owners = padded(segments, fill=PADDING)
        rows = Rows(padded(tokens), padded(positions), owners, padded(deciders))
        counted = np.arange(self.answers) < len(targets)
        places, answers = padded(predictors, self.answers), padded(targets, self.answers)
        return Packed(rows, places, answers, counted)
