"""Where the controllers start."""

import math

import jax.numpy as jnp
import numpy as np

from skipnet.lm.model.controller import FRESH_LOGIT, unit_sized
from skipnet.lm.training.objectives import predict
from skipnet.lm.training.packing import Packer
from skipnet.lm.training.pruning.mask_choice import least_useful, top_layers
from skipnet.lm.training.settings import TrainSettings
from skipnet.lm.training.tunable import Tunable
from skipnet.transformer.policies import FixedLayers, layers_in, threshold_table
from skipnet.transformer.tuning import Tuned

CALIBRATION_TOKENS = 1024
LOGIT_PER_RANK = 0.7
"""The controllers start unsure about the few layers on either side of the cut."""
SMALLEST_SPREAD = 0.25
"""Of a channel, relative to the median one: a few rows may not show that it ever varies."""


def calibrated_gates(
    model: Tunable, packer: Packer, settings: TrainSettings, classifying: bool
) -> tuple[Tuned, list[int]]:
    """The gates' arrays, and the least useful layers in the order in which they were dropped."""
    layers, rows = model.depth, packer.first_rows(CALIBRATION_TOKENS)

    biases, count = np.full(layers, FRESH_LOGIT, np.float32), layers_in(settings.skip, layers)
    considered = min(count + math.floor(-FRESH_LOGIT / LOGIT_PER_RANK), layers - 2)
    order: list[int] = []
    if settings.calibrate:
        order = (
            top_layers(model, considered) if classifying else least_useful(model, rows, considered)
        )
        ranked = LOGIT_PER_RANK * (count - 0.5 - np.arange(len(order)))
        biases -= 2 * LOGIT_PER_RANK
        biases[order] = np.minimum(ranked, -FRESH_LOGIT)

    # The tokens that decide are those that predict an answer.
    thresholds = threshold_table(FixedLayers(tuple(order[:count])), 1, layers).T[..., None]
    inputs = [
        predict(model, row, thresholds).trace.inputs[:, 0, row.predictors[row.counted]]
        for row in rows
    ]
    seen = np.asarray(unit_sized(jnp.concatenate(inputs, axis=1)))
    spread = seen.std(1) + SMALLEST_SPREAD * np.median(seen.std(1), axis=1, keepdims=True) + 1e-3
    arrays = {"bias": biases, "mean": seen.mean(1), "scale": 1 / spread}
    return {f"controller.gate_{name}": array for name, array in arrays.items()}, order
