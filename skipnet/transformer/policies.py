"""Which layers to skip.

A policy is a table of thresholds, with a row for each pass and a column for each layer. Pass 0
reads the prompt, and pass n reads the nth generated token. A layer is skipped when its
controller's probability of skipping exceeds its threshold. The table is an argument of the
compiled programs, so changing the policy compiles nothing.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

from runkit.errors import UserError

SKIP, RUN = -1.0, 1.0
"""Thresholds that every probability exceeds, and that none does."""


class Policy(Protocol):
    """Any object that gives a table of thresholds. -1 always skips a layer, and 1 never does."""

    def thresholds(self, passes: int, layers: int) -> Float[np.ndarray, "#passes #layers"]: ...


def threshold_table(policy: Policy, passes: int, layers: int) -> Float[np.ndarray, "passes layers"]:
    """The first and last layers run under any policy."""
    table = np.broadcast_to(policy.thresholds(passes, layers), (passes, layers)).astype(np.float32)
    table[:, [0, -1]] = RUN
    return table


def running_layers(policy: Policy, layers: int) -> tuple[int, ...]:
    """Those that a model with no controllers runs in its first pass."""
    return tuple(np.flatnonzero(threshold_table(policy, 1, layers)[0] != SKIP).tolist())


def removed_layers(policy: Policy) -> tuple[int, ...]:
    """Those that even a prompt's shared prefix skips."""
    return tuple(policy.skipped) if isinstance(policy, FixedLayers) else ()


def layers_in(share: float, layers: int) -> int:
    """How many layers make up `share` of them."""
    if not 0 <= share <= 1 or (count := round(share * layers)) > max(0, layers - 2):
        raise UserError(
            f"cannot skip {share:.0%} of {layers} layers, since the first and last always run; "
            f"give a share from 0 to {max(0, layers - 2) / layers:.2f}"
        )
    return count


@dataclass(frozen=True)
class NoSkipping:
    """Run every layer."""

    def thresholds(self, passes: int, layers: int) -> np.ndarray:
        return np.array(RUN)


@dataclass(frozen=True)
class Learned:
    """The controllers decide. A lower threshold skips more."""

    threshold: float = 0.5

    def thresholds(self, passes: int, layers: int) -> np.ndarray:
        if not 0 <= self.threshold <= 1:
            raise UserError(f"threshold {self.threshold} is not a probability; give 0 to 1")
        return np.array(self.threshold)


@dataclass(frozen=True)
class FixedLayers:
    """Always skip these layers, counted from 0, as if the model did not have them."""

    skipped: tuple[int, ...]

    def thresholds(self, passes: int, layers: int) -> np.ndarray:
        if wrong := [layer for layer in self.skipped if not 0 < layer < layers - 1]:
            raise UserError(f"layer {wrong[0]} cannot be skipped; choose from 1 to {layers - 2}")
        return np.where(np.isin(np.arange(layers), self.skipped), SKIP, RUN)


@dataclass(frozen=True)
class StaticCut:
    """Always skip this share of the layers: those just below the last."""

    share: float

    def thresholds(self, passes: int, layers: int) -> np.ndarray:
        cut = range(layers - 1 - layers_in(self.share, layers), layers - 1)
        return FixedLayers(tuple(cut)).thresholds(passes, layers)


@dataclass(frozen=True)
class SkipDecode:
    """The prompt runs whole. Later tokens skip ever more, shallow layers first, up to `share`."""

    share: float

    def thresholds(self, passes: int, layers: int) -> np.ndarray:
        counts = np.linspace(0, layers_in(self.share, layers), passes).round()
        return np.where(np.arange(layers) <= counts[:, None], SKIP, RUN)
