"""Each stage's loss, for one group of packed rows.

They share a signature: the model, the rows, a random key and the finished share of the stage.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from skipnet.lm.decoding.calibration import divergence
from skipnet.lm.model.teacher_forcing import Exploration, Trace, teacher_forced_pass
from skipnet.lm.training.packing import Packed
from skipnet.lm.training.settings import TrainSettings
from skipnet.lm.training.tunable import Tunable
from skipnet.transformer.layers.attention import SHARED
from skipnet.transformer.policies import RUN, SKIP

TARGET_PULL = 60.0
"""Nats lost per squared miss of the target skip ratio."""
DISCOUNT = 0.5
"""Of a generated token's credit for each later token's loss, which it touches only by its key."""
LONGEST_SIMILAR_RUN = 3
FINAL_SHARPNESS = 2.0
"""Stage 4 ends up sampling nearly as inference thresholds: its logits are scaled up to this."""


class Outcome(NamedTuple):
    trace: Trace
    log_probabilities: Float[Array, "rows answers vocabulary"]
    losses: Float[Array, "rows answers"]
    loss: Float[Array, ""]
    skip_ratio: Float[Array, ""]
    """Its value is that of the masks drawn, and its gradient that of their expectation."""


class Objectives(NamedTuple):
    settings: TrainSettings

    def outcome(
        self,
        model: Tunable,
        batch: Packed,
        thresholds: Array,
        exploration: Exploration = Exploration(),
    ) -> Outcome:
        """The teacher-forced pass under `thresholds`, with its cross-entropy and skip ratio."""
        thresholds = thresholds.at[0].set(RUN).at[-1].set(RUN)
        trace = teacher_forced_pass(
            *model, batch.rows, thresholds, exploration, self.settings.rematerialise
        )
        predicted = model.predictions(trace.states, batch)
        losses = batch.cross_entropy(predicted)
        real = batch.rows.segments > SHARED
        expected = trace.probabilities.mean(0).mean(where=real)
        ratio = _with_gradient_of(expected, trace.skipped.mean(0).mean(where=real))
        return Outcome(trace, predicted, losses * batch.counted, batch.mean(losses), ratio)

    def adapters(self, model: Tunable, batch: Packed, key: PRNGKeyArray, _: Array) -> Array:
        """Stage 1: cross-entropy, under the calibrated controllers' masks or with no skipping."""
        draws = _uniform(key, model, batch)
        thresholds = draws if self.settings.calibrate else RUN + 0 * draws
        return self.outcome(model, batch, thresholds).loss

    def pretrain(self, model: Tunable, batch: Packed, key: PRNGKeyArray, _: Array) -> Array:
        """CE + alpha * (KL(s1, s2) + KL(t, s1) + KL(t, s2)), for a teacher that skips nothing."""
        tripled = _repeated(batch, 3)
        draws = _uniform(key, model, tripled)
        if not self.settings.calibrate:
            draws = jnp.where(draws < self.settings.skip, SKIP, RUN)
        outcome = self.outcome(model, tripled, draws.at[:, ::3].set(RUN))
        teacher, first, second = (outcome.log_probabilities[copy::3] for copy in range(3))
        teacher = jax.lax.stop_gradient(teacher)
        kl = divergence(first, second) + divergence(teacher, first) + divergence(teacher, second)
        return outcome.loss + self.settings.consistency * batch.mean(kl)

    def reinforce(self, model: Tunable, batch: Packed, key: PRNGKeyArray, progress: Array) -> Array:
        """Its value is minus the reward."""
        run = jnp.ceil(LONGEST_SIMILAR_RUN - (LONGEST_SIMILAR_RUN + 1) * progress)
        boost = jnp.where(run > 0, self.settings.similarity_boost, 0)
        exploration = Exploration(similar=(self.settings.similarity, run, boost))
        outcome, surrogate = self._sampled(model, batch, key, exploration)
        return _with_gradient_of(surrogate, outcome.loss) + self.compute_cost(
            model, outcome.skip_ratio
        )

    def joint(self, model: Tunable, batch: Packed, key: PRNGKeyArray, progress: Array) -> Array:
        """Stage 4: the task loss, with a falling weight, and the cost of the layers that run."""
        weight = 1 + (self.settings.final_task_weight - 1) * progress
        exploration = Exploration(sharpness=FINAL_SHARPNESS**progress)
        if self.settings.joint_gradient == "reinforce":
            outcome, surrogate = self._sampled(model, batch, key, exploration)
            task = weight * outcome.loss + _with_gradient_of(surrogate, jnp.zeros(()))
        else:
            # The controllers' reward is the task loss too, and that part must not decay.
            exploration = exploration._replace(pathwise=1 / weight)
            outcome = self.outcome(model, batch, _uniform(key, model, batch), exploration)
            task = weight * outcome.loss
        return task + self.compute_cost(model, outcome.skip_ratio)

    def compute_cost(self, model: Tunable, skip_ratio: Array) -> Array:
        """The reward's term for compute, in nats."""
        if cost := self.settings.layer_cost:
            return cost * model.depth * (1 - skip_ratio)
        return TARGET_PULL * (skip_ratio - self.settings.skip) ** 2

    def _sampled(
        self, model: Tunable, batch: Packed, key: PRNGKeyArray, exploration: Exploration
    ) -> tuple[Outcome, Array]:
        """An outcome under sampled masks, and a term whose gradient is REINFORCE's for its loss."""
        samples = self.settings.samples
        batch = _repeated(batch, samples)
        outcome = self.outcome(model, batch, _uniform(key, model, batch), exploration)
        credited = jnp.einsum("rta,ra->rt", _credit(batch), jax.lax.stop_gradient(outcome.losses))
        credited = credited.reshape(-1, samples, credited.shape[-1])
        others = (credited.sum(1, keepdims=True) - credited) / (samples - 1)
        excess = (credited - others).reshape(-1, credited.shape[-1])
        trace = outcome.trace
        chances = jnp.where(trace.skipped, trace.probabilities, 1 - trace.probabilities)
        return outcome, (excess * jnp.log(chances + 1e-9).sum(0)).sum() / batch.counted.sum()


predict = jax.jit(Objectives(TrainSettings()).outcome)
"""The outcome under given thresholds, outside training."""


def _credit(batch: Packed) -> Float[Array, "rows tokens answers"]:
    """Credit assignment: how far each token's decisions are held responsible for each loss."""
    rows, index = batch.rows, jnp.arange(batch.rows.tokens.shape[1])
    answering = jnp.take_along_axis(rows.segments, batch.predictors, 1)
    same = rows.segments[..., None] == answering[:, None]
    ahead = batch.predictors[:, None] - index[:, None]
    decides_for_prompt = jnp.roll(rows.deciders, 1, axis=1) == index
    weight = jnp.where(decides_for_prompt[..., None], 1, DISCOUNT ** jnp.abs(ahead))
    return jnp.where((rows.deciders == index)[..., None] & same & (ahead >= 0), weight, 0)


def _uniform(key: PRNGKeyArray, model: Tunable, batch: Packed) -> Array:
    """Against uniform thresholds, a controller skips with exactly its probability."""
    return jax.random.uniform(key, (model.depth, *batch.rows.tokens.shape))


def _repeated(batch: Packed, times: int) -> Packed:
    return jax.tree.map(lambda x: jnp.repeat(x, times, axis=0), batch)


def _with_gradient_of(source: Array, value: Array) -> Array:
    return source + jax.lax.stop_gradient(value - source)
