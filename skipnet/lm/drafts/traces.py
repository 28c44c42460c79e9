"""What a draft head learns from: a model's own texts, with the features behind each token."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from runkit.cli.console import progress_bar
from runkit.stopwatch import Stopwatch
from skipnet.lm.decoding.prompts import Prompt, bucket, by_length
from skipnet.lm.decoding.request import Request
from skipnet.lm.decoding.scheduler import WINDOW
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.model.draft_head import look_up
from skipnet.lm.settings import DecodeSettings, DraftSettings

ROUNDS = 8
"""The most texts for one prompt. The first is greedy, and the others are sampled for variety."""
TEMPERATURE = 0.6


class Traces(NamedTuple):
    """Generated tokens, text after text."""

    features: Float[np.ndarray, "tokens width"]
    tokens: Int[np.ndarray, " tokens"]
    offered: Int[np.ndarray, " tokens"]
    """The look-up's guess at the token after this one."""
    matched: Int[np.ndarray, " tokens"]
    following: Int[np.ndarray, " tokens"]
    """How many more tokens the text has."""


def generate_traces(
    model: LanguageModel,
    prompts: Sequence[Prompt],
    settings: DraftSettings,
    seconds: float = math.inf,
    rounds: int = ROUNDS,
) -> Traces:
    """Continue the prompts until `settings.tokens` are written or the time is up."""
    features: dict[Request, list[np.ndarray]] = defaultdict(list)
    rows, written = min(settings.batch_size, bucket(len(prompts), 1)), 0

    def keep(request: Request, new: np.ndarray) -> None:
        nonlocal written
        features[request].append(new)
        written += len(new)

    def enough() -> bool:
        return written >= settings.tokens or (written > 0 and watch.read() > seconds)

    scheduler = model.drafting(0).scheduler(rows, keep)
    # Prompts of one length are read together, but a budget must not favour the long or the short.
    chunks = [prompts[start : start + 8 * rows] for start in range(0, len(prompts), 8 * rows)]
    with Stopwatch() as watch, progress_bar(desc="writing", total=settings.tokens) as bar:
        for round_, chunk in itertools.product(range(rounds), chunks):
            decoding = DecodeSettings(
                max_new_tokens=settings.max_new_tokens,
                temperature=TEMPERATURE * bool(round_),
                seed=settings.seed + round_,
            )
            for index in reversed(by_length(chunk)):
                scheduler.submit(chunk[index], decoding)
            while not (scheduler.idle or enough()):
                scheduler.step(WINDOW)
                bar.update(min(written, settings.tokens) - bar.n)
            if enough():
                break
    texts = [_trace(request, np.concatenate(parts)) for request, parts in features.items()]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *texts)


def _trace(request: Request, features: np.ndarray) -> Traces:
    count, text = len(request.tokens), np.zeros(bucket(request.length, 256), np.int32)
    text[: request.length] = [*request.prompt.prefix, *request.prompt.rest, *request.tokens]
    offered, matched = np.array(_look_ups(text))[:, request.prompt.length : request.length]
    return Traces(features, np.int32(request.tokens), offered, matched, np.arange(count)[::-1])


@jax.jit
def _look_ups(text: jax.Array) -> tuple[jax.Array, jax.Array]:
    lengths = np.arange(len(text)) + 1
    return jax.lax.map(lambda length: look_up(text, length), lengths, batch_size=256)
