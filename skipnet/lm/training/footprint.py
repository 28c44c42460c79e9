"""The memory that training needs on each device, worked out from config.json alone."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax

from runkit.settings import LoopSettings
from runkit.training.step import initial_state
from skipnet.lm.footprint import blank_decoder, gigabytes_per_device
from skipnet.lm.training.settings import StageName, TrainSettings
from skipnet.lm.training.stages import stages_of
from skipnet.lm.training.tunable import Tunable, training_linear


class TrainingFootprint(NamedTuple):
    """Gigabytes on each device, before activations."""

    frozen: float
    state: float
    """The trained arrays, with their EMA and AdamW's moments."""


def training_footprint(
    folder: str | Path, settings: TrainSettings, devices: int, stage: StageName = "joint"
) -> TrainingFootprint:
    """Work out the memory of training. This needs no accelerator, and no weights.

    Args:
        folder: Holds the model's config.json.
        settings: The run's. Its tuning, precision, rank and bottleneck matter.
        devices: How many share one copy of the frozen weights.
        stage: Decides which arrays are trained.
    """
    make_linear, trains = training_linear(settings), stages_of(settings)[stage].trains
    build = partial(blank_decoder, folder, make_linear, settings.bottleneck)
    model = jax.eval_shape(lambda: Tunable.of(build()))
    state = jax.eval_shape(lambda m: initial_state(m.arrays(*trains), LoopSettings()), model)
    return TrainingFootprint(gigabytes_per_device(model, devices), gigabytes_per_device(state, 1))
