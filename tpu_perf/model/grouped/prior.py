"""The cost of each option before any training: a gate for each slot, times a magnitude.

The weights were set by looking at five real programs, which docs/tpu_perf/benchmarks.md names.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from tpu_perf.model.grouped.frequency import Survival
from tpu_perf.model.grouped.physics import BySlot, Slots

WASTE_EXPONENT = 0.75
LOG_SCALE = 5.75
"""Spreads costs far enough that their logarithm tells both slow and fast configs apart."""


class Prior(NamedTuple):
    varies: BySlot
    gates: BySlot
    """A slot is free at 0 and below, and costs its whole magnitude from 1."""
    log_magnitudes: BySlot

    @property
    def costs(self) -> Float[np.ndarray, " options"]:
        return (self.varies * self.gates.clip(0, 1) * np.exp(self.log_magnitudes)).sum(axis=1)


def prior_of(slots: Slots, survival: Survival | None) -> Prior:
    """From the graph alone, an option costs time where the slot that binds has the worse order.

    With frequencies, it costs time where the search dropped it, and most where the search dropped
    every option that shares the slot. Either way, the cost grows with the padding that it adds.
    """
    log_magnitudes = LOG_SCALE + WASTE_EXPONENT * slots.log_waste
    if survival is None:
        return Prior(slots.varies, 2 * slots.binds_and_flips - 1, log_magnitudes)
    gates = 2 - 2 * survival.of_option.clip(0, 3)[:, None] + slots.binds_and_flips
    slot_was_dropped = expit(3 * (1 - survival.of_slot))
    return Prior(slots.varies, gates, log_magnitudes + 2 * (slots.binds + slot_was_dropped - 1))
