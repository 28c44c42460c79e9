"""Pads blocks to a few shared shapes, so that a collection compiles a few programs.

A block is a tree of arrays that stays valid when any array's first axis is padded with zeros.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

Sizes = Int[np.ndarray, " arrays"]
"""The length of each array in a block."""

MAX_PLANNED = 4
SMALLEST = 32
TOLERATED_WASTE = 3
CHEAP = 20_000
"""Below this total length, compiling another program costs more than padding ever will."""


def sizes_of(block: Any) -> Sizes:
    return np.array([len(leaf) if leaf.ndim else 0 for leaf in jax.tree.leaves(block)])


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


def plan(samples: Sequence[Sizes]) -> list[Sizes]:
    """A few nested shapes, smallest first, with room for blocks like the samples."""
    totals = np.array([sizes.sum() for sizes in samples])
    ratio = max(TOLERATED_WASTE, (totals.max() / max(CHEAP, totals.min())) ** (1 / MAX_PLANNED))
    limits = [totals.max() / ratio**power for power in range(MAX_PLANNED)]
    limits = [
        limit
        for limit in limits
        if limit == totals.max() or limit >= max(totals.min(), CHEAP / ratio)
    ]
    largest = [np.max(np.array(samples)[totals <= limit], axis=0) for limit in reversed(limits)]
    return [_round_up(sizes * 1.05, steps_per_doubling=8) for sizes in largest]


def choose(shapes: Sequence[Sizes], sizes: Sizes) -> Sizes:
    """The smallest of `shapes` that suits `sizes`, or else a new shape that does."""
    holding = [shape for shape in shapes if (shape >= sizes).all()]
    if holding:
        best = min(holding, key=np.sum)
        if best.sum() <= max(CHEAP, TOLERATED_WASTE**2 * sizes.sum()):
            return best
    # Growing from the smaller shapes keeps the new one useful to their blocks too.
    smaller = [shape for shape in shapes if shape.sum() <= TOLERATED_WASTE * sizes.sum()]
    return np.max([_round_up(sizes, steps_per_doubling=2), *smaller], axis=0)


def _round_up(sizes: np.ndarray, steps_per_doubling: int) -> Sizes:
    sizes = np.maximum(sizes, SMALLEST)
    step = 2 ** np.floor(np.log2(sizes)) / steps_per_doubling
    return (np.ceil(sizes / step) * step).astype(int)
