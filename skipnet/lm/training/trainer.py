"""Runs one stage through the shared training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from runkit.loop import Task, fit
from runkit.rundir import Record, RunDirectory
from runkit.settings import LoopSettings
from runkit.step import accumulating_step
from skipnet.lm.calibration import divergence, least_useful_layers
from skipnet.lm.controller import FRESH_LOGIT
from skipnet.lm.policies import FixedLayers, Learned, Policy, layers_in, threshold_table
from skipnet.lm.training.objectives import Objectives
from skipnet.lm.training.packing import Packed, Packer
from skipnet.lm.training.settings import StageName, TrainSettings
from skipnet.lm.training.stages import policy_of, stages_of
from skipnet.lm.training.tunable import Tunable, Tuned

VALIDATION_TOKENS = 2048
CALIBRATION_TOKENS = 1024
VALIDATIONS = 6
FEWEST_STEPS, MOST_EPOCHS = 200, 5
"""By default a small dataset is repeated, up to this often, to give the dense stage its steps."""
LOGIT_PER_RANK = 0.7
"""Calibrated controllers start unsure about the few layers either side of the cut."""
TRAINING_SHARE_OF_BUDGET = 0.8


@dataclass(frozen=True)
class Trainer:
    settings: TrainSettings
    mesh: Mesh
    training: Packer
    held_out: Packer
    instructions: Packer

    def run(self, name: StageName, model: Tunable, directory: RunDirectory) -> Record:
        """`model` holds the results of the stage's parents."""
        if name == "calibrate":
            return self._calibrate(model, directory)
        names = list(stages_of(self.settings))
        stage, packer = (
            stages_of(self.settings)[name],
            self.instructions if name == "adapters" else self.training,
        )
        # Stages that are compared see the same examples in the same order.
        twin = {"static": "joint", "static_pretrained": "joint", "reinforce_plain": "reinforce"}
        number = names.index(twin.get(name, name))  # type: ignore[arg-type]
        first_row = number * 1000 * packer.rows_per_epoch

        def batch(step: int) -> tuple[Packed, np.ndarray]:
            rows = packer.rows(first_row + step * self._rows_per_step, self._rows_per_step)
            groups = jax.tree.map(lambda x: x.reshape(-1, self.mesh.size, x.shape[-1]), rows)
            rng = np.random.default_rng([self.settings.seed, number, step])
            return groups, rng.integers(2**31, size=groups.targets.shape[:2], dtype=np.int32)

        policy = policy_of(name, self.settings)
        task = Task(
            title=name,
            params=model.arrays(*stage.trains),
            loss=stage_loss(name, self.settings, model.ends.architecture.layers),
            batch=batch,
            validate=lambda tuned: self._validate(model.holding(tuned), policy),
            # Where the masks change, losses are not comparable, and the last weights are kept.
            merit=lambda metrics: None if isinstance(policy, Learned) else -metrics["loss"],
            make_step=partial(_step_on, model),
        )
        return fit(task, self._loop_settings(name), directory, self.mesh)

    @property
    def _rows_per_step(self) -> int:
        groups = round(self.settings.batch_tokens / self.training.tokens / self.mesh.size)
        return max(1, groups) * self.mesh.size

    def _loop_settings(self, name: StageName) -> LoopSettings:
        stages, budget = stages_of(self.settings), self.settings.max_minutes
        stage, epoch = stages[name], self.training.rows_per_epoch / self._rows_per_step
        epochs = self.settings.epochs or float(np.clip(FEWEST_STEPS / epoch, 1, MOST_EPOCHS))
        share = stage.length * stage.cost / sum(s.length * s.cost for s in stages.values())
        return LoopSettings(
            seed=self.settings.seed,
            steps=math.ceil(epochs * epoch * stage.length),
            max_minutes=budget and budget * TRAINING_SHARE_OF_BUDGET * share,
            learning_rate=stage.learning_rate,
            weight_decay=0,
            average_decay=0,
            validations=VALIDATIONS,
        )

    def _first_rows(self, packer: Packer, tokens: int) -> list[Packed]:
        count = min(packer.rows_per_epoch, math.ceil(tokens / packer.tokens))
        return [packer.rows(index, 1) for index in range(count)]

    def _validate(self, model: Tunable, policy: Policy) -> Record:
        rows = self._first_rows(self.held_out, VALIDATION_TOKENS)
        thresholds = threshold_table(policy, 1, model.ends.architecture.layers)[0]
        loss, ratio = np.mean([_predict(model, row, thresholds)[:2] for row in rows], axis=0)
        return {"loss": float(loss), "skip_ratio": float(ratio)}

    def _calibrate(self, model: Tunable, directory: RunDirectory) -> Record:
        """Set the controllers' biases from the order in which the layers can best be dropped."""
        layers, gates = model.ends.architecture.layers, model.arrays("gates")
        count, order = layers_in(self.settings.skip, layers), []
        if self.settings.calibrate:
            rows = self._first_rows(self.training, CALIBRATION_TOKENS)

            def predictions(dropped: list[int]) -> Array:
                thresholds = threshold_table(FixedLayers(tuple(dropped)), 1, layers)[0]
                return jnp.concatenate([_predict(model, row, thresholds)[2] for row in rows])

            counted, whole = np.concatenate([row.counted for row in rows]), predictions([])
            unsure = math.floor(-FRESH_LOGIT / LOGIT_PER_RANK)
            order = least_useful_layers(
                lambda dropped: float(divergence(whole, predictions(dropped)).mean(where=counted)),
                layers,
                min(count + unsure, layers - 2),
            )
            biases = np.full(layers, 1.5 * FRESH_LOGIT, np.float32)
            biases[order] = np.minimum(
                LOGIT_PER_RANK * (count - 0.5 - np.arange(len(order))), -FRESH_LOGIT
            )
            gates["controller.gate_bias"] = biases
        directory.save_best(gates, {})
        return {"least_useful_layers": order}


def stage_loss(name: StageName, settings: TrainSettings, layers: int) -> Callable[..., Array]:
    """As `accumulating_step` takes it."""
    if name == "reinforce_plain":
        name, settings = "reinforce", replace(settings, similarity_boost=0)
    objectives, policy = Objectives(settings), policy_of(name, settings)
    if isinstance(policy, Learned):
        objective = getattr(objectives, name)
    else:
        objective = partial(objectives.fixed, jnp.array(threshold_table(policy, 1, layers)[0]))

    def loss(tuned: Tuned, model: Tunable, batch: tuple[Packed, Array], progress: Array) -> Array:
        rows, seeds = batch
        return objective(model.holding(tuned), rows, jax.random.key(seeds[0]), progress)

    return loss


def _step_on(model: Tunable, loss: Callable, settings: LoopSettings, mesh: Mesh) -> Callable:
    return partial(accumulating_step(loss, settings, mesh), model)


@jax.jit
def _predict(model: Tunable, rows: Packed, thresholds: Array) -> tuple[Array, Array, Array]:
    outcome = Objectives(TrainSettings()).outcome(model, rows, thresholds[:, None, None])
    return outcome.loss, outcome.skip_ratio, outcome.log_probabilities
