"""Refits each layer of a pruned network, by least squares, to the outputs that it had before.

Layers are fitted in order, each on what the fitted ones before it really give, so each also makes
up for their errors and for any dropped block.
"""

import math
from collections.abc import Container, Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from runkit.cli.console import progress_bar
from skipnet.vision.data.images import Images
from skipnet.vision.model.channels import channel_groups
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import IMAGE, Activation, Graph, Node
from skipnet.vision.model.network import ConvNet, Maps, apply
from skipnet.vision.model.operators import ACTIVATIONS, RESPONSIVE
from skipnet.vision.pruning.least_squares import Rows, refit
from skipnet.vision.pruning.planning import PruningPlan, pruned

MOST_ROWS, ROWS_PER_INPUT = 24_000, 64
"""Positions on which a layer is fitted."""
STORED = jnp.bfloat16
_POINTWISE = Node("", "")
type Inputs = list[tuple[Maps, Maps | None]]


def reconstructed(model: Model, plan: PruningPlan, images: Images, spared: Container) -> ConvNet:
    """A layer in `spared` is refitted only if it has lost inputs."""
    smaller = pruned(model.network, plan)
    old, new = model.network.arrays, smaller.arrays
    standardised = jax.jit(lambda x: model.card.preprocessing.standardised(x).astype(STORED))
    inputs = [standardised(pixels) for pixels in model.padded_batches(images)]
    before, after = _Pass(model.network.graph, inputs), _Pass(smaller.graph, inputs)
    groups, changed = channel_groups(model.network), False
    remaining = {node.name: node for node in after.graph}

    for node in progress_bar(before.graph, desc="reconstructing"):
        own, arrays = remaining.get(node.name), jax.device_put(old.get(node.name))
        narrowed = node.name in new and new[node.name][0].shape[2] < old[node.name][0].shape[2]
        changed = changed or narrowed or own is None
        sums = before.sums(node, arrays)
        if own is not None:
            if narrowed or (changed and node.dense and node.name not in spared):
                kept = groups.kept_of(node.name, plan.kept)
                new[own.name] = _refitted(own, new[own.name], after.inputs(own), sums, kept)
            after.advance(own, after.sums(own, jax.device_put(new.get(own.name))))
        before.advance(node, sums)
    return ConvNet(smaller.graph, new)


class _Pass:
    """All the images, taken through a network one node at a time."""

    def __init__(self, graph: Graph, images: list[Maps]) -> None:
        self.graph, self._values = graph.unpooled(), {IMAGE: list(images)}

    def inputs(self, node: Node) -> Inputs:
        sources = self._values[node.source]
        others = self._values[node.other] if node.other else [None] * len(sources)
        return list(zip(sources, others, strict=True))

    def sums(self, node: Node, arrays: tuple | None) -> list[Maps]:
        """The node's outputs before its activation. Inputs that are needed no more are freed."""
        inputs, needed = self.inputs(node)[::-1], self.graph.needed_after(self.graph.index(node))
        self._values = {name: maps for name, maps in self._values.items() if name in needed}
        # Nodes that differ only in their names share a program.
        kind = node._replace(name="", source="", other=None, activation=None)
        return [_sum(kind, arrays, *inputs.pop()).block_until_ready() for _ in range(len(inputs))]

    def advance(self, node: Node, sums: list[Maps]) -> None:
        self._values[node.name] = [_activated(node.activation, maps) for maps in sums]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _activated(activation: Activation | None, sums: Maps) -> Maps:
    return ACTIVATIONS[activation](sums)


@partial(jax.jit, static_argnums=0)
def _sum(node: Node, arrays: tuple | None, x: Maps, other: Maps | None) -> Maps:
    return apply(node, arrays, x, other, dtype=STORED).astype(STORED)


def _refitted(
    node: Node, arrays: tuple, inputs: Inputs, targets: list[Maps], kept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    weight, bias = arrays
    matrix, shape = weight.reshape(-1, len(bias)), targets[0].shape[:3]
    rng = np.random.default_rng(0)
    count = math.ceil(min(MOST_ROWS, ROWS_PER_INPUT * len(matrix)) / len(inputs))
    chosen = (np.sort(rng.permutation(math.prod(shape))[:count]) for _ in inputs)
    places = [np.unravel_index(flat, shape) for flat in chosen]

    def gathered(batches: Iterable, side: int = 1, reader: Node = _POINTWISE) -> np.ndarray:
        pairs = zip(batches, places, strict=True)
        parts = [_windows_at(np.asarray(x), at, side, reader) for x, at in pairs]
        return np.concatenate(parts).astype(np.float32)

    sources, residuals = zip(*inputs, strict=True)
    rows = Rows(
        gathered(sources, len(weight), node),
        gathered(residuals) if node.other else 0,
        gathered(targets).take(kept, axis=1),
    )
    matrix, bias = refit(matrix, bias, rows, RESPONSIVE[node.activation][0])
    return matrix.reshape(weight.shape), bias


def _windows_at(
    maps: np.ndarray, places: tuple[np.ndarray, ...], side: int, node: Node
) -> np.ndarray:
    """The kernel's inputs for a few output positions, without making those of the others."""
    image, top, left = (index[:, None, None] for index in places)
    offsets = np.arange(side) - node.margins(side)[0]
    y, x = top * node.stride + offsets[:, None], left * node.stride + offsets
    windows = maps[image, y % maps.shape[1], x % maps.shape[2]]
    windows[(y < 0) | (y >= maps.shape[1]) | (x < 0) | (x >= maps.shape[2])] = 0
    return windows.reshape(len(windows), -1)
