"""Chooses what to remove to meet a budget, and removes it."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from skipnet.vision.model.graph import (
    HEAD,
    IMAGE,
    Graph,
    convolutions,
    droppable_blocks,
    positions,
    spaces,
    without_block,
)
from skipnet.vision.model.resnet import ResNet
from skipnet.vision.pruning.importance import Importance
from skipnet.vision.settings import Budget

WIDTH_STEP = 16
"""int8 kernels work on this many channels at a time; other widths run no faster."""


class Cut(NamedTuple):
    kept: Mapping[str, Int[np.ndarray, " channels"]]
    """For each space; one that is absent keeps all its channels."""
    dropped_blocks: tuple[str, ...] = ()


class _Plan(NamedTuple):
    graph: Graph
    widths: dict[str, int]
    dropped: tuple[str, ...]


def cost_of(network: ResNet, budget: Budget, size: int) -> int:
    return network.macs(size) if budget == "macs" else network.parameters()


def least_cost(network: ResNet, budget: Budget, size: int) -> int:
    """With every droppable block gone and every width at its narrowest."""
    kept = {
        space: np.arange(min(WIDTH_STEP, len(network.arrays[space][1])))
        for space in set(spaces(network.graph).values()) - {IMAGE, HEAD}
    }
    return cost_of(
        removed(network, Cut(kept, tuple(droppable_blocks(network.graph)))), budget, size
    )


def plan_cut(
    network: ResNet, importance: Importance, budget: Budget, size: int, limit: float
) -> Cut:
    """Takes the step with the least harm for what it saves, until the cost is within `limit`.

    If no step is left first, that is the cut.
    """
    space_of, arrays = spaces(network.graph), network.arrays
    places, rankings = positions(network.graph, size), importance.channels

    def cost(plan: _Plan) -> int:
        total = 0
        for node in convolutions(plan.graph):
            side, _, inputs, outputs = arrays[node.name][0].shape
            inputs, outputs = (
                plan.widths.get(space_of[node.source], inputs),
                plan.widths.get(space_of[node.name], outputs),
            )
            weights = side**2 * inputs * outputs
            total += weights * places[node.name] if budget == "macs" else weights + outputs
        return total

    def steps(plan: _Plan) -> Iterator[tuple[float, _Plan]]:
        for space in dict.fromkeys(space_of[node.name] for node in plan.graph):
            if (width := plan.widths.get(space, 0)) > WIDTH_STEP:
                narrower = (width - 1) // WIDTH_STEP * WIDTH_STEP
                harm = rankings[space].harms[narrower:width].sum()
                yield harm, plan._replace(widths=plan.widths | {space: narrower})
        for block, harm in importance.blocks(plan.dropped).items():
            yield harm, _Plan(without_block(plan.graph, block), plan.widths, (*plan.dropped, block))

    plan = _Plan(network.graph, {space: len(r.order) for space, r in rankings.items()}, ())
    while (now := cost(plan)) > limit and (options := list(steps(plan))):
        # What a step saves beyond the limit is worth nothing.
        plan = min(options, key=lambda o: o[0] / (now - max(cost(o[1]), limit)))[1]
    return Cut(
        {space: np.sort(rankings[space].order[:w]) for space, w in plan.widths.items()},
        plan.dropped,
    )


def removed(network: ResNet, cut: Cut) -> ResNet:
    """A smaller network, whose outputs are those of masking what the cut removes."""
    space_of, arrays = spaces(network.graph), network.arrays
    graph = functools.reduce(without_block, cut.dropped_blocks, network.graph)
    smaller = {}
    for node in convolutions(graph):
        weight, bias = map(np.asarray, arrays[node.name])
        inputs, outputs = (
            cut.kept.get(space_of[name], slice(None)) for name in (node.source, node.name)
        )
        smaller[node.name] = weight[:, :, inputs][..., outputs], bias[outputs]
    return ResNet(graph, smaller)
