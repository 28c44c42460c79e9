"""The layouts to consider for dots and convolutions, where no file lists any."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from tpu_perf.data import schema
from tpu_perf.data.graph import LayoutOptions

OPTIONS_PER_OP = 10
type Choices = Int[np.ndarray, "configs ops"]
"""Option 0 leaves an op to the compiler."""


def layout_options(nodes: Sequence[int], ranks: Sequence[Sequence[int]]) -> LayoutOptions:
    """`ranks` are of each op's output and two operands."""
    tables = [_options_of(*own) for own in ranks]
    sizes = np.array(list(map(len, tables)), np.int32)
    evenly = np.repeat(1 / sizes, sizes).astype(np.float32)
    return LayoutOptions(np.array(nodes, np.int32), sizes, np.concatenate(tables), evenly)


def layouts_of(options: LayoutOptions, choices: np.ndarray) -> Int[np.ndarray, "... ops 18"]:
    return options.layouts[options.starts + choices]


def random_choices(sizes: np.ndarray, count: int, rng: np.random.Generator) -> Choices:
    """At most `count` distinct configs, the default first. Some change few ops, and some all."""
    changed = rng.random((4 * count, len(sizes))) < rng.random((4 * count, 1))
    drawn = rng.integers(sizes, size=changed.shape) * changed
    drawn[0] = 0
    return drawn[np.sort(np.unique(drawn, axis=0, return_index=True)[1])[:count]]


def _options_of(*ranks: int) -> Int[np.ndarray, "options 18"]:
    """As in the dataset, an option names a port's two most minor axes. Fewest changes first."""
    ports = [[(), *_other_minor_axes(rank)] for rank in ranks]
    combinations = sorted(
        itertools.product(*map(enumerate, ports)),
        key=lambda ports: (sum(bool(axes) for _, axes in ports), sum(place for place, _ in ports)),
    )[:OPTIONS_PER_OP]
    table = np.full((len(combinations), schema.PORTS, schema.MAX_RANK), -1, np.int8)
    for row, combination in zip(table, combinations, strict=True):
        for slots, (_, axes) in zip(row, combination, strict=True):
            slots[: len(axes)] = axes
    return table.reshape(len(table), -1)


def _other_minor_axes(rank: int) -> list[tuple[int, int]]:
    """Swap the last two axes, or move one other to either of the two minor places."""
    if not 2 <= rank <= schema.MAX_RANK:
        return []
    last = rank - 1
    moved = [pair for axis in range(last - 2, -1, -1) for pair in ((last, axis), (axis, last))]
    return [(last - 1, last), *moved]
