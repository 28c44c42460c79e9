"""Runs one stage through the shared training loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from runkit import backend
from runkit.distributed import hosts
from runkit.distributed.devices import DATA_AXIS
from runkit.loop import Task, fit
from runkit.settings import LoopSettings
from runkit.storage.rundir import RunDirectory
from skipnet.lm.training.gate_init import calibrated_gates
from skipnet.lm.training.objectives import Objectives, predict
from skipnet.lm.training.packing import Packed, Packer
from skipnet.lm.training.pruning.mask_choice import best_mask, top_layers
from skipnet.lm.training.pruning.repair import repaired_weights
from skipnet.lm.training.pruning.static_mask import mask_of, predict_without, static_mask_loss
from skipnet.lm.training.settings import StageName, TrainSettings
from skipnet.lm.training.stages import COMPARED_WITH, StageResult, lineage, stages_of
from skipnet.lm.training.tunable import Tunable, training_linear
from skipnet.transformer.policies import (
    FixedLayers,
    Learned,
    Policy,
    StaticCut,
    layers_in,
    removed_layers,
    running_layers,
    threshold_table,
)
from skipnet.transformer.tuning import Tuned

VALIDATION_TOKENS = 2048
VALIDATIONS = 6
FEWEST_STEPS, MOST_EPOCHS = 200, 5
"""By default a small dataset is repeated, up to this often, to give the first stage its steps."""
TRAINING_SHARE_OF_BUDGET = 0.8
REPAIR_TOKENS = 4096, 32_768
REPAIR_SHARE = 0.25
"""Of the tokens that the pruned model then trains on, within those limits."""


class Frozen(NamedTuple):
    """The two share most of their weights."""

    model: Tunable
    teacher: Tunable | None = None


@dataclass(frozen=True)
class Trainer:
    settings: TrainSettings
    mesh: Mesh
    training: Packer
    held_out: Packer
    instructions: Packer
    classifying: bool
    stages: Sequence[StageName]
    """Those that share the time budget."""

    def run(
        self,
        name: StageName,
        model: Tunable,
        directory: RunDirectory,
        policy: Policy,
        teacher: Tunable | None = None,
        steps: int | None = None,
    ) -> StageResult:
        """Train a stage, from a `model` that holds the results of its parents.

        `teacher` is the model to distil. `steps` replaces the stage's own length.
        """
        model = model.placed(self.mesh)
        if name == "calibrate":
            gates, order = calibrated_gates(model, self.training, self.settings, self.classifying)
            directory.save_best(gates, {})
            return {"least_useful_layers": order}
        packer = self.instructions if name == "adapters" else self.training
        # Each stage reads on from where its parents stopped.
        parents = lineage(self.settings, COMPARED_WITH.get(name, name))[:-1]
        first_step = sum(map(self._steps, parents))
        places = np.arange(self._rows_per_step).reshape(-1, self._rows_at_once * self._data_shards)
        share = hosts.share(places.shape[1])

        def batch(step: int) -> tuple[Packed, np.ndarray]:
            rows = packer.rows((first_step + step) * places.size + places[:, share].ravel())
            groups = jax.tree.map(lambda x: x.reshape(len(places), -1, x.shape[-1]), rows)
            rng = np.random.default_rng([self.settings.seed, first_step + step])
            return groups, rng.integers(2**31, size=places.shape, dtype=np.int32)[:, share]

        task = Task(
            title=name,
            params=model.arrays(*stages_of(self.settings)[name].trains),
            loss=stage_loss(name, self.settings, policy, model.depth),
            batch=batch,
            validate=lambda tuned: self._validate(model.holding(tuned).placed(self.mesh), policy),
            # The masks change as a stage goes on, so its losses cannot rank its weights.
            merit=lambda _: None,
            frozen=Frozen(model, teacher and teacher.placed(self.mesh)),
        )
        return cast(StageResult, fit(task, self._loop_settings(name, steps), directory, self.mesh))

    def prune(
        self, model: Tunable, directory: RunDirectory, teacher: Tuned, steps: int | None
    ) -> StageResult:
        """Remove some layers, repair the others, and train them for `steps`.

        `teacher` holds the dense model's arrays.
        """
        settings, model = self.settings, model.placed(self.mesh)
        count = layers_in(settings.skip, model.depth)
        if self.classifying or not count:
            removed = top_layers(model, count)
        else:
            removed = best_mask(model, self.training, settings, count)
        mask = FixedLayers(tuple(sorted(removed)))
        tokens = REPAIR_SHARE * (steps or self._steps("pruned")) * settings.batch_tokens
        sample = self.training.first_rows(np.clip(tokens, *REPAIR_TOKENS))
        weights = repaired_weights(model, running_layers(mask, model.depth), sample)
        student = model.with_weights(weights, training_linear(settings))
        dense = model.holding(teacher) if settings.distillation else None
        result = self.run("pruned", student, directory, mask, dense, steps)
        if settings.tuning != "full":
            directory.save_best(directory.best_arrays() | weights, directory.best_record() or {})
        return {**result, "skipped_layers": list(mask.skipped)}

    @property
    def _data_shards(self) -> int:
        return self.mesh.shape[DATA_AXIS] * hosts.count()

    @property
    def _rows_per_step(self) -> int:
        groups = round(self.settings.batch_tokens / self.training.tokens / self._data_shards)
        return max(1, groups) * self._data_shards

    @property
    def _rows_at_once(self) -> int:
        """On each device: as many as the back end likes, among those that divide its rows."""
        rows = self._rows_per_step // self._data_shards
        most = max(1, backend.current().microbatch_tokens // self.training.tokens)
        return max(count for count in range(1, most + 1) if rows % count == 0)

    def _steps(self, name: StageName) -> int:
        epoch = self.training.rows_per_epoch / self._rows_per_step
        epochs = self.settings.epochs or float(np.clip(FEWEST_STEPS / epoch, 1, MOST_EPOCHS))
        return math.ceil(epochs * epoch * stages_of(self.settings)[name].length)

    def _loop_settings(self, name: StageName, steps: int | None) -> LoopSettings:
        stages, budget = stages_of(self.settings), self.settings.max_minutes
        work = {n: stages[n].length * stages[n].cost for n in self.stages}
        share = work[name] / sum(work.values())
        minutes = budget and budget * TRAINING_SHARE_OF_BUDGET * share
        return LoopSettings(
            seed=self.settings.seed,
            steps=steps or self._steps(name),
            max_minutes=minutes,
            learning_rate=stages[name].learning_rate,
            weight_decay=0,
            average_decay=0,
            # On a slow CPU, validating would use up much of a short budget.
            validations=int(np.clip((minutes or math.inf) / 3, 1, VALIDATIONS)),
        )

    def _validate(self, model: Tunable, policy: Policy) -> dict[str, float]:
        rows = self.held_out.first_rows(VALIDATION_TOKENS)
        if not isinstance(policy, Learned | StaticCut):
            mask = mask_of(removed_layers(policy), model)
            losses = [
                row.mean(row.cross_entropy(predict_without(model, row, mask))) for row in rows
            ]
            return {"loss": float(np.mean(losses)), "skip_ratio": float(mask.mean())}
        thresholds = threshold_table(policy, 1, model.depth)[0]
        outcomes = (predict(model, row, thresholds[:, None, None]) for row in rows)
        loss, ratio = np.mean([(outcome.loss, outcome.skip_ratio) for outcome in outcomes], axis=0)
        return {"loss": float(loss), "skip_ratio": float(ratio)}


def stage_loss(
    name: StageName, settings: TrainSettings, policy: Policy, layers: int
) -> Callable[..., Array]:
    """As `accumulating_step` takes it."""
    if name == "reinforce_plain":
        name, settings = "reinforce", replace(settings, similarity_boost=0)
    objectives = Objectives(settings)

    def loss(tuned: Tuned, frozen: Frozen, batch: tuple[Packed, Array], progress: Array) -> Array:
        (model, teacher), (rows, seeds) = frozen, batch
        if isinstance(policy, Learned):
            key = jax.random.key(seeds[0])
            return getattr(objectives, name)(model.holding(tuned), rows, key, progress)
        if isinstance(policy, StaticCut):
            thresholds = jnp.array(threshold_table(policy, 1, layers).T[..., None])
            return objectives.outcome(model.holding(tuned), rows, thresholds).loss
        running, again = running_layers(policy, layers), settings.rematerialise
        return static_mask_loss(tuned, model, rows, running, again, teacher, settings.distillation)

    return loss
