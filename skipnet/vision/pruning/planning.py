"""Chooses what to remove to meet a budget, and removes it."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import HEAD, IMAGE, Graph
from skipnet.vision.model.resnet import ResNet
from skipnet.vision.pruning.importance import Importance
from skipnet.vision.settings import Budget

WIDTH_STEP = 16
"""int8 kernels work on this many channels at a time; other widths run no faster."""


class PruningPlan(NamedTuple):
    kept: Mapping[str, Int[np.ndarray, " channels"]]
    """For each channel group; one that is absent keeps all its channels."""
    dropped_blocks: tuple[str, ...] = ()


class _Shape(NamedTuple):
    graph: Graph
    widths: dict[str, int]
    dropped: tuple[str, ...]


def least_cost(model: Model, budget: Budget) -> int:
    """With every droppable block gone and every width at its narrowest."""
    graph, arrays = model.network.graph, model.network.arrays
    groups = set(graph.channel_groups().values()) - {IMAGE, HEAD}
    kept = {group: np.arange(min(WIDTH_STEP, len(arrays[group][1]))) for group in groups}
    smallest = pruned(model.network, PruningPlan(kept, tuple(graph.droppable_blocks())))
    return Model(smallest, model.card).cost(budget)


def plan_pruning(model: Model, importance: Importance, budget: Budget, limit: float) -> PruningPlan:
    """Takes the least salient step for its saving, until the cost meets `limit` or none is left."""
    graph, arrays, rankings = model.network.graph, model.network.arrays, importance.channels
    group_of, places = graph.channel_groups(), graph.positions(model.card.preprocessing.size)

    def cost(shape: _Shape) -> int:
        total = 0
        for node in shape.graph.convolutions():
            side, _, inputs, outputs = arrays[node.name][0].shape
            outputs = shape.widths.get(group_of[node.name], outputs)
            weights = side**2 * shape.widths.get(group_of[node.source], inputs) * outputs
            total += weights * places[node.name] if budget == "macs" else weights + outputs
        return total

    def steps(shape: _Shape) -> Iterator[tuple[float, _Shape]]:
        graph, widths, dropped = shape
        for group in dict.fromkeys(group_of[node.name] for node in graph):
            if (width := widths.get(group, 0)) > WIDTH_STEP:
                narrower = (width - 1) // WIDTH_STEP * WIDTH_STEP
                saliency = rankings[group].saliencies[narrower:width].sum()
                yield saliency, _Shape(graph, widths | {group: narrower}, dropped)
        for block, saliency in importance.blocks(dropped).items():
            yield saliency, _Shape(graph.without_block(block), widths, (*dropped, block))

    shape = _Shape(graph, {group: len(r.order) for group, r in rankings.items()}, ())
    while (now := cost(shape)) > limit and (options := list(steps(shape))):
        # What a step saves beyond the limit is worth nothing.
        shape = min(options, key=lambda o: o[0] / (now - max(cost(o[1]), limit)))[1]
    kept = {group: np.sort(rankings[group].order[:width]) for group, width in shape.widths.items()}
    return PruningPlan(kept, shape.dropped)


def pruned(network: ResNet, plan: PruningPlan) -> ResNet:
    """A smaller network, whose outputs are those of masking what the plan removes."""
    group_of, arrays = network.graph.channel_groups(), network.arrays
    graph = functools.reduce(Graph.without_block, plan.dropped_blocks, network.graph)
    for node in graph.convolutions():
        weight, bias = map(np.asarray, arrays[node.name])
        inputs = plan.kept.get(group_of[node.source], slice(None))
        outputs = plan.kept.get(group_of[node.name], slice(None))
        arrays[node.name] = weight[:, :, inputs][..., outputs], bias[outputs]
    return ResNet(graph, arrays)
