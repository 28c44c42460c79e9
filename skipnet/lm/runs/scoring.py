"""The log-probabilities of given tokens, by teacher forcing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from skipnet.lm.decoding.calibration import predictions_of
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.prompts import Prompt
from skipnet.transformer.policies import RUN, SKIP, Policy, removed_layers, threshold_table


class TokenScore(NamedTuple):
    log_probability: float
    likeliest: dict[int, float]
    """The likeliest tokens in its place, with their log-probabilities."""


@dataclass(frozen=True)
class AfterPrompt:
    """A policy under which teacher forcing computes what decoding from `prompt` does.

    Left to itself, it would let each token of the prompt decide. In decoding, the prefix runs
    every layer that is not removed, and the rest of the prompt follows one decision.
    """

    prompt: Prompt
    skipped: Bool[np.ndarray, "passes layers"]
    """By the passes that have been run, the first of which read the prompt."""
    policy: Policy
    """For any later pass."""

    def thresholds(self, passes: int, layers: int) -> np.ndarray:
        table = threshold_table(self.policy, passes - self.prompt.length + 1, layers)
        table[: len(self.skipped)] = np.where(self.skipped, SKIP, RUN)
        prefix = np.full((len(self.prompt.prefix), layers), RUN)
        prefix[:, list(removed_layers(self.policy))] = SKIP
        return np.concatenate([prefix, table[:1].repeat(len(self.prompt.rest), 0), table[1:]])


def token_scores(
    engine: Engine, tokens: Sequence[int], policy: Policy, top: int
) -> list[TokenScore]:
    """For each token but the first, given those before it, with the `top` likeliest tokens."""
    scores = []
    for first, predicted in predictions_of(engine, tokens[:-1], policy):
        best = jax.device_get(jax.lax.top_k(predicted, max(top, 1)))
        rows = zip(tokens[first + 1 :], np.asarray(predicted), *best, strict=False)
        scores += [
            TokenScore(float(row[token]), dict(zip(ids[:top].tolist(), x.tolist(), strict=False)))
            for token, row, x, ids in rows
        ]
    return scores


def log_probabilities_after(
    engine: Engine, policy: AfterPrompt, written: Sequence[int]
) -> Float[np.ndarray, "passes vocabulary"]:
    """Of the next token: after the policy's prompt, and then after each token of `written`."""
    prompt = policy.prompt
    states = engine.teacher_forced([*prompt.prefix, *prompt.rest, *written], policy)
    last = prompt.length - 1 + np.arange(len(written) + 1)
    return np.asarray(engine.log_probabilities(states[last]))
