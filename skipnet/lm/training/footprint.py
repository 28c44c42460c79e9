"""Whether a training step fits a slice of accelerators, worked out from config.json alone."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from runkit.settings import LoopSettings
from runkit.training.step import Schedule, accumulating_step, initial_state
from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.footprint import blank_decoder, described, gigabytes_per_device
from skipnet.lm.training.packing import ROW_TOKENS, Encoded, Packer
from skipnet.lm.training.settings import StageName, TrainSettings
from skipnet.lm.training.stages import stages_of
from skipnet.lm.training.trainer import stage_loss
from skipnet.lm.training.tunable import Tunable, training_linear
from skipnet.transformer.sharding import abstract_model_mesh, module_shardings


class TrainingFootprint(NamedTuple):
    """Gigabytes on each device, and the stage's step as it lowers for that many TPUs."""

    frozen: float
    state: float
    """The trained arrays, with their average and AdamW's moments."""
    exported: jax.export.Exported


def training_footprint(
    folder: Path, settings: TrainSettings, devices: int, stage: StageName = "joint"
) -> TrainingFootprint:
    """Allocates nothing, and needs no accelerator. Half of a row is taken to be answers."""
    mesh, loop = abstract_model_mesh(devices), LoopSettings()

    def build() -> Tunable:
        return Tunable.of(
            blank_decoder(folder, partial(training_linear, settings), settings.bottleneck)
        )

    model = described(build, partial(module_shardings, mesh))
    state = described(
        lambda: initial_state(build().arrays(*stages_of(settings)[stage].trains), loop),
        partial(jax.tree.map, lambda _: NamedSharding(mesh, PartitionSpec())),
    )
    tokens = settings.row_tokens or ROW_TOKENS[-1]
    half = (0,) * (tokens // 2)
    rows = Packer([Encoded(Prompt((), half), half)], tokens, 0).rows(range(devices))
    batch = jax.tree.map(lambda x: x[None], (rows, np.zeros(devices, np.int32)))
    step = accumulating_step(
        stage_loss(stage, settings, model.ends.architecture.layers), loop, mesh
    )
    exported = jax.export.export(step, platforms=["tpu"])(model, state, batch, Schedule())
    return TrainingFootprint(gigabytes_per_device(model), gigabytes_per_device(state), exported)
