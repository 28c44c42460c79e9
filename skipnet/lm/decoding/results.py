"""What a language model returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float


@dataclass(frozen=True)
class Answer:
    text: str
    skipped: Bool[np.ndarray, "passes layers"]
    """The layers skipped by the pass behind each new token. The first pass read the prompt."""
    prompt_tokens: int
    """How many tokens the first pass read, after the shared prefix."""

    @property
    def skip_ratio(self) -> float:
        return skip_ratio([self])


@dataclass(frozen=True)
class Generation(Answer):
    """A prompt's continuation, and the layers that each of its tokens skipped."""

    token_ids: list[int]
    """The new tokens, with the end-of-text token if one came."""
    finished: bool
    """False if the text stopped at `max_new_tokens`, and not at an end token or a stop string."""
    outvoted: bool
    """Whether `voting` ever overruled this row. If not, the text is the one that it gets alone."""
    tokens_per_second: float
    """Of its whole batch, leaving out the prompt, compiling and the first pass after it."""
    passes: int
    """Through the model. Each accepted draft saves one."""


@dataclass(frozen=True)
class Classification(Answer):
    """`text` is the likeliest label."""

    probabilities: Float[np.ndarray, " labels"]


def skip_ratio(answers: Sequence[Answer]) -> float:
    """The share of (token, layer) pairs skipped, over prompts and new tokens but not the prefix."""
    shares = np.concatenate([answer.skipped.mean(axis=1) for answer in answers])
    tokens = [n for a in answers for n in [a.prompt_tokens, *[1] * (len(a.skipped) - 1)]]
    return float(np.average(shares, weights=tokens))
