"""Chooses what to remove to meet a budget, and removes it."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from skipnet.vision.model.channels import Kept, channel_groups
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import BASIS, Graph, Node
from skipnet.vision.model.network import ConvNet
from skipnet.vision.pruning.importance import Importance, Ranking
from skipnet.vision.settings import Budget

WIDTH_STEP = 16
"""int8 kernels work on this many channels at a time; other widths run no faster."""


class PruningPlan(NamedTuple):
    kept: Kept
    dropped_blocks: tuple[str, ...] = ()


class _Shape(NamedTuple):
    widths: dict[str, int]
    dropped: tuple[str, ...]


def least_cost(model: Model, budget: Budget) -> int:
    """With every droppable block gone and every width at its narrowest."""
    groups = channel_groups(model.network)
    kept = {g: np.arange(min(_step(unit), groups.widths[g])) for g, unit in groups.units.items()}
    plan = PruningPlan(kept, tuple(model.network.graph.droppable_blocks()))
    return Model(pruned(model.network, plan), model.card).cost(budget)


def most_prunable(model: Model, budget: Budget) -> float:
    """The largest share of its cost that the model can lose."""
    return 1 - least_cost(model, budget) / model.cost(budget)


def plan_pruning(
    model: Model,
    importance: Importance,
    budget: Budget,
    limit: float,
    prices: Mapping[str, float] | None = None,
) -> PruningPlan:
    """Takes the least salient step for its saving, until the cost meets `limit` or none is left.

    With `prices`, such as each layer's seconds for one MAC, the saving is counted at those.
    """
    graph, arrays, groups = model.network.graph, model.network.arrays, channel_groups(model.network)
    sides, blocks = graph.sides(model.card.preprocessing.size), graph.droppable_blocks()
    rankings = {g: _in_units(importance.channels[g], unit) for g, unit in groups.units.items()}

    def cost_of(node: Node, widths: dict[str, int]) -> int:
        side, _, inputs, _ = arrays[node.name][0].shape
        outputs = groups.width(node.name, widths)
        weights = side**2 * (groups.width(node.source, widths) if node.dense else inputs) * outputs
        return weights * sides[node.name] ** 2 if budget == "macs" else weights + outputs

    def cost(shape: _Shape) -> tuple[int, float]:
        """In the budget's units, and at the prices."""
        gone = {node.name for block in shape.dropped for node in blocks[block]}
        own = {n.name: cost_of(n, shape.widths) for n in graph.convolutions() if n.name not in gone}
        priced = (
            (x * prices[name.removesuffix(BASIS)] for name, x in own.items())
            if prices
            else own.values()
        )
        return sum(own.values()), sum(priced)

    def savings(shape: _Shape, now: int, price: float) -> Iterator[tuple[float, _Shape]]:
        """The saliency of each step, for a unit of what it saves."""
        for saliency, to in steps(shape):
            then, lower = cost(to)
            # What a step saves beyond the limit is worth nothing.
            if then < now:
                yield saliency / ((price - lower) * (now - max(then, limit)) / (now - then)), to

    def steps(shape: _Shape) -> Iterator[tuple[float, _Shape]]:
        widths, dropped = shape
        for group, width in widths.items():
            if width > (step := _step(groups.units[group])):
                narrower = (width - 1) // step * step
                saliency = rankings[group].saliencies[narrower:width].sum()
                yield saliency, _Shape(widths | {group: narrower}, dropped)
        for block, saliency in importance.blocks(dropped).items():
            yield saliency, _Shape(widths, (*dropped, block))

    shape = _Shape({group: groups.widths[group] for group in rankings}, ())
    while (costs := cost(shape))[0] > limit and (options := list(savings(shape, *costs))):
        shape = min(options, key=lambda option: option[0])[1]
    kept = {group: np.sort(rankings[group].order[:width]) for group, width in shape.widths.items()}
    return PruningPlan(kept, shape.dropped)


def pruned(network: ConvNet, plan: PruningPlan) -> ConvNet:
    """A smaller network, whose outputs are those of masking what the plan removes."""
    groups, arrays, blocks = (
        channel_groups(network),
        network.arrays,
        network.graph.droppable_blocks(),
    )
    dropped = (blocks[name] for name in plan.dropped_blocks)
    graph = functools.reduce(Graph.without_block, dropped, network.graph)
    for node in graph.convolutions():
        weight, bias = map(np.asarray, arrays[node.name])
        inputs = slice(None) if node.grouped else groups.kept_of(node.source, plan.kept)
        outputs = groups.kept_of(node.name, plan.kept)
        arrays[node.name] = weight[:, :, inputs][..., outputs], bias[outputs]
    return ConvNet(graph, arrays)


def _step(unit: int) -> int:
    return -(-WIDTH_STEP // unit) * unit


def _in_units(ranking: Ranking, unit: int) -> Ranking:
    """With each run of `unit` adjacent channels ranked as one."""
    if unit == 1:
        return ranking
    totals = np.bincount(ranking.order // unit, ranking.saliencies)
    order = np.argsort(-totals, kind="stable")
    return Ranking(
        (unit * order[:, None] + np.arange(unit)).ravel(), totals[order].repeat(unit) / unit
    )
