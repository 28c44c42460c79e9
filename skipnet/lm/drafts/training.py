"""Fits a draft head to its model's traces."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from runkit.distributed.devices import DATA_AXIS
from runkit.errors import UserError
from runkit.loop import Task, fit
from runkit.settings import LoopSettings
from runkit.storage.rundir import RunDirectory
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.decoding.speculative import DRAFT_TOKENS
from skipnet.lm.drafts.traces import Traces, generate_traces
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.model.draft_head import DraftHead, Guess, Lookup, untrained_weights
from skipnet.lm.settings import DraftSettings
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.layers.linear import FloatLinear
from skipnet.transformer.tuning import Tuned

CHOICES = 4096
"""The head guesses among the commonest tokens, since a whole vocabulary would cost a fifth of a
pass for each draft. It can only copy the others."""
CHAINS_PER_STEP = 256
VALIDATION_TOKENS = 6144
MOST_HELD_OUT = 64
TEACHER_TEMPERATURE = 0.5
"""Sharpens the targets, since only the likeliest token is accepted."""
FEATURE_WEIGHT = 2.0
WRITING_SHARE_OF_BUDGET = 0.6


class DraftResult(TypedDict):
    tokens: int
    """That the model wrote for the head to learn from."""
    steps: int
    tokens_per_pass: float
    """On held-out prompts."""
    lookup_tokens_per_pass: float
    """The same with no head."""


class _Frozen(NamedTuple):
    embeddings: EmbeddingsAndHead
    rows: Float[Array, "choices width"]
    constants: Tuned

    def head(self, weights: Tuned) -> DraftHead:
        return DraftHead.of(weights | self.constants, self.rows, FloatLinear)


def train_head(
    model: LanguageModel, prompts: Sequence[Prompt], settings: DraftSettings, run: RunDirectory
) -> DraftResult:
    """Have the model continue the prompts, and train a head on that. `run` gets its arrays."""
    if len(prompts) < 2:
        raise UserError("a draft head needs two or more prompts; give a few hundred")
    shuffled = [prompts[i] for i in np.random.default_rng(settings.seed).permutation(len(prompts))]
    held = min(MOST_HELD_OUT, math.ceil(len(prompts) / 10))
    budget = 60 * (settings.max_minutes or math.inf) * WRITING_SHARE_OF_BUDGET
    held_out = generate_traces(model, shuffled[:held], settings, budget / 8, rounds=1)
    traces = generate_traces(model, shuffled[held:], settings, budget * 7 / 8)
    return fit_head(model.engine, traces, held_out, settings, run)


def fit_head(
    engine: Engine, traces: Traces, held_out: Traces, settings: DraftSettings, run: RunDirectory
) -> DraftResult:
    # A text's last token has nothing after it to guess, so its loss is 0.
    starts = np.flatnonzero(traces.following) if traces.following.any() else np.zeros(1, int)
    frozen = _frozen(engine, traces)
    validation = _chains(held_out, np.arange(min(VALIDATION_TOKENS, len(held_out.tokens))))
    chains = CHAINS_PER_STEP * engine.mesh.shape[DATA_AXIS]

    def batch(step: int) -> Traces:
        chosen = np.random.default_rng([settings.seed, step]).choice(starts, (1, chains))
        return _chains(traces, chosen)

    def validate(weights: Tuned) -> dict[str, float]:
        drafts = _drafts(weights, frozen, validation)
        return {"tokens_per_pass": _tokens_per_pass(drafts, validation)}

    task = Task(
        title="draft head",
        params=untrained_weights(traces.features.shape[1], settings.seed),
        loss=_loss,
        batch=batch,
        validate=validate,
        merit=lambda metrics: metrics["tokens_per_pass"],
        frozen=frozen,
    )
    loop = LoopSettings(
        seed=settings.seed,
        steps=math.ceil(settings.epochs * len(starts) / chains),
        max_minutes=settings.max_minutes and settings.max_minutes * (1 - WRITING_SHARE_OF_BUDGET),
        learning_rate=settings.learning_rate,
        weight_decay=0.3,
        validations=3,
    )
    outcome = fit(task, loop, run, engine.mesh)
    record = run.best_record() or {}
    run.save_best(run.best_arrays() | frozen.constants, record)
    return {
        "tokens": len(traces.tokens),
        "steps": outcome["steps"],
        "tokens_per_pass": record["validation"]["tokens_per_pass"],
        "lookup_tokens_per_pass": _tokens_per_pass(validation.offered[:, :-1], validation),
    }


def _frozen(engine: Engine, traces: Traces) -> _Frozen:
    decoder, vocabulary = engine.decoder, engine.architecture.vocabulary
    allowed = np.asarray(decoder.of_choices(np.arange(vocabulary)))
    # Ties go to low ids, which a tokenizer gives to common tokens.
    commonest = np.argsort(-np.bincount(traces.tokens, minlength=vocabulary)[allowed], stable=True)
    choices = np.sort(allowed[commonest[:CHOICES]]).astype(np.int32)
    constants = {
        "choices": choices,
        "mean": traces.features.mean(0),
        "spread": traces.features.std(0) + 1e-3,
        "embedding_mean": decoder.embeddings.embedding.rows(choices).mean(0),
    }
    return _Frozen(decoder.embeddings, decoder.embeddings.output.rows(choices), constants)


def _chains(traces: Traces, starts: np.ndarray) -> Traces:
    """Each start with the tokens that a pass would draft from it, along a new axis."""
    offsets = np.minimum(np.arange(DRAFT_TOKENS + 1), traces.following[starts][..., None])
    return jax.tree.map(lambda x: x[starts[..., None] + offsets], traces)


def _guesses(head: DraftHead, frozen: _Frozen, chains: Traces) -> list[tuple[Guess, Lookup]]:
    """As in decoding, each guess reads the last one's state. It reads the true token, though:
    after a wrong one, no guess would count."""
    state, guesses = head.standardised(chains.features[:, 0]), []
    for depth in range(DRAFT_TOKENS):
        lookup = Lookup(chains.offered[:, depth], chains.matched[:, depth])
        guesses.append((head(frozen.embeddings, state, chains.tokens[:, depth], lookup), lookup))
        state = guesses[-1][0].state
    return guesses


def _loss(weights: Tuned, frozen: _Frozen, chains: Traces, _: Array) -> Array:
    """Cross-entropy against the model's own distribution, and the error of the features."""
    head, total = frozen.head(weights), jnp.zeros(())
    for depth, (guess, lookup) in enumerate(_guesses(head, frozen, chains)):
        features = chains.features[:, depth + 1]
        # The look-up's token has the last column, so its own column is left out.
        is_offered = (head.vectors["choices"] == lookup.token[:, None]) & (lookup.matched > 0)[
            :, None
        ]
        offered = (features * frozen.embeddings.output.rows(lookup.token)).sum(1, keepdims=True)
        logits = [
            jnp.where(is_offered, -jnp.inf, features @ frozen.rows.T),
            jnp.where(lookup.matched[:, None] > 0, offered, -jnp.inf),
        ]
        target = jax.nn.softmax(jnp.concatenate(logits, axis=1) / TEACHER_TEMPERATURE)
        drawn = jax.nn.log_softmax(guess.logits) + jax.nn.log_sigmoid(-guess.copy_logit)[:, None]
        also_drawn = jnp.where(is_offered.any(1), (drawn * is_offered).sum(1), -30)
        copied = jnp.logaddexp(jax.nn.log_sigmoid(guess.copy_logit), also_drawn)
        losses = -(target[:, :-1] * drawn).sum(1) - target[:, -1] * copied
        losses += FEATURE_WEIGHT * jnp.square(guess.state - head.standardised(features)).mean(1)
        total += (losses * (chains.following[:, 0] > depth)).mean() / (depth + 1)
    return total


@jax.jit
def _drafts(weights: Tuned, frozen: _Frozen, chains: Traces) -> Int[Array, "chains drafts"]:
    head = frozen.head(weights)
    return jnp.stack([head.likeliest(*pair) for pair in _guesses(head, frozen, chains)], axis=1)


def _tokens_per_pass(drafts: Int[Array, "chains drafts"], chains: Traces) -> float:
    """Replays decoding, where `chains` start at every token of some texts in turn."""
    following = chains.following[:, 0]
    accepted = np.cumprod(np.asarray(drafts) == chains.tokens[:, 1:], axis=1).sum(1)
    gains, place = [], 0
    while place < len(following):
        gains.append(gain := min(1 + accepted[place], following[place]))
        place += max(1, gain)
    return float(np.mean([gain for gain in gains if gain] or [1]))
