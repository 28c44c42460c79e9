"""Pads blocks to a few shared shapes, so that a collection compiles a few programs.

A block is a tree of arrays that stays valid when any array's first axis is padded with zeros.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

type Sizes = Int[np.ndarray, " arrays"]
"""The length of each array in a block."""

MAX_PLANNED = 4
HEADROOM = 1.05
TOLERATED_WASTE = 2
NEGLIGIBLE_WORK = 800_000
"""Below this much work, compiling another program costs more than padding ever will."""


def sizes_of(block: Any) -> Sizes:
    return np.array([len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves(block)])


def work_of(block: Any) -> int:
    """Roughly the numbers that a step touches. Even a row of one index moves a whole vector."""
    return sum(max(leaf.size, 64 * len(leaf)) for leaf in jax.tree.leaves(block) if leaf.ndim)


def pad(block: Any, sizes: Sizes) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], stack([block], sizes))


def stack(blocks: Sequence[Any], sizes: Sizes) -> Any:
    """Pad the blocks and join them along a new first axis."""
    lengths = iter(sizes)

    def stack_arrays(*arrays: np.ndarray) -> np.ndarray:
        length, first = next(lengths), arrays[0]
        if first.ndim == 0:
            return np.stack(arrays)
        stacked = np.zeros((len(arrays), length, *first.shape[1:]), first.dtype)
        for row, array in zip(stacked, arrays, strict=True):
            row[: len(array)] = array
        return stacked

    return jax.tree.map(stack_arrays, *blocks)


def plan(samples: Sequence[Sizes], work: Sequence[int]) -> list[Sizes]:
    """A few nested shapes, smallest first, with room for blocks like the samples."""
    sizes = np.array(samples)
    totals = np.maximum(work, NEGLIGIBLE_WORK)
    ratio = max(TOLERATED_WASTE, (totals.max() / totals.min()) ** (1 / MAX_PLANNED))
    limits = totals.max() / ratio ** np.arange(MAX_PLANNED)[::-1]
    largest = [sizes[totals <= limit].max(axis=0) for limit in limits if limit >= totals.min()]
    return [_round_up(shape * HEADROOM, smallest=32, steps_per_doubling=8) for shape in largest]


def from_plan(shapes: Sequence[Sizes], sizes: Sizes) -> Sizes:
    """The first planned shape that holds `sizes`. A rare larger block stretches the last."""
    for shape in shapes:
        if (shape >= sizes).all():
            return shape
    return np.where(sizes > shapes[-1], _round_up(sizes), shapes[-1])


class GrowingShapes:
    """Shapes for blocks that are not known in advance: adds one only when none suits."""

    def __init__(self, shapes: Sequence[Sizes] = ()) -> None:
        self.shapes = list(shapes)

    def choose(self, sizes: Sizes) -> Sizes:
        """The smallest known shape that holds `sizes` with little waste, or else a new one."""
        own = _round_up(sizes)
        affordable = [s for s in self.shapes if s.sum() <= 2 * TOLERATED_WASTE * own.sum()]
        if holding := [shape for shape in affordable if (shape >= sizes).all()]:
            return min(holding, key=np.sum)
        # Growing from the smaller shapes keeps the new one useful to their blocks too.
        self.shapes.append(np.max([own, *(s for s in affordable if s.sum() <= own.sum())], axis=0))
        return self.shapes[-1]


def _round_up(sizes: np.ndarray, smallest: int = 256, steps_per_doubling: int = 1) -> Sizes:
    sizes = np.maximum(sizes, smallest)
    step = 2 ** np.floor(np.log2(sizes)) / steps_per_doubling
    return (np.ceil(sizes / step) * step).astype(int)
