"""Turns a graph into the arrays that the group network reads."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph
from tpu_perf.model.context import Context, number_context
from tpu_perf.model.features import Features, join, transfer_seconds
from tpu_perf.model.grouped.frequency import shows_a_search, survival_of
from tpu_perf.model.grouped.groups import Groups
from tpu_perf.model.grouped.physics import slots_of
from tpu_perf.model.grouped.prior import Prior, prior_of
from tpu_perf.model.ports import option_features
from tpu_perf.settings import ModelSettings

OPS_READ = 64
"""The attention reads each group's slowest op, and then the graph's slowest up to this many."""
MAX_DEGREE = 16
"""A tuple or a constant with more neighbours would bring in the whole graph, and says little."""


class GroupedGraph(NamedTuple):
    context: Context
    anchors: Int[np.ndarray, "ops_read 3"]
    """The context states of an op and its operands."""
    group_of_op: Int[np.ndarray, " ops_read"]
    op_weights: Float[np.ndarray, " ops_read"]
    """They add up to 1 in each group."""
    shares: Float[np.ndarray, " groups"]
    """Of the configurable ops' roofline time."""
    owners: Int[np.ndarray, " options"]
    features: Features
    prior: Prior
    log_seconds: Float[np.ndarray, ""]
    """A rough cost of the whole graph, to which the network adds."""


class GroupBlock(NamedTuple):
    graph: GroupedGraph
    options: Int[np.ndarray, "groups configs"]
    """The option that each group takes in each config."""


class GroupEncoder:
    """With `frequency`, it uses the options' frequencies if they come from a search."""

    def __init__(self, graph: Graph, settings: ModelSettings, frequency: bool) -> None:
        groups = Groups(graph)
        self.program, self.starts, self.leaders = graph.fingerprint, groups.starts, groups.leaders
        self.uses_frequency = frequency and shows_a_search(groups)
        slots, survival = slots_of(groups), survival_of(groups) if self.uses_frequency else None
        shares = groups.seconds / groups.seconds.sum()
        of_frequency = np.zeros((len(groups.owners), 2 + schema.PORTS))
        if survival:
            of_frequency = join(np.ones(len(groups.owners)), *survival).clip(-1, 4)
        features = join(
            *slots._replace(log_waste=slots.log_waste / 4 + 1),
            _pooled_features(groups, settings),
            np.log(shares[groups.owners]) / 4,
            np.log(np.bincount(groups.of_op)[groups.owners]) / 4,
            of_frequency,
        )

        read = _ops_to_read(groups)
        tensors, seconds, of_op = groups.tensors[read], groups.op_seconds[read], groups.of_op[read]
        context, context_of = number_context(_without_hubs(graph), tensors, settings)
        arrays = GroupedGraph(
            context,
            context_of[tensors],
            of_op,
            seconds / np.bincount(of_op, seconds)[of_op],
            shares,
            groups.owners,
            features,
            prior_of(slots, survival),
            np.array(np.log(groups.seconds.sum() + transfer_seconds(graph.bytes.max()))),
        )
        self.graph: GroupedGraph = jax.tree.map(
            lambda x: x.astype(np.float32 if x.dtype.kind == "f" else np.int32), arrays
        )

    def block(self, configs: np.ndarray, length: int) -> tuple[GroupBlock, int]:
        """A block of `length` columns, and how many leading `configs` fitted into it."""
        options = (self.starts + configs[:length, self.leaders]).T.astype(np.int32)
        count = options.shape[1]
        return GroupBlock(self.graph, np.pad(options, ((0, 0), (0, length - count)), "edge")), count


def _pooled_features(groups: Groups, settings: ModelSettings) -> Features:
    options = groups.op_options
    columns = [(options.layouts + 1) / 3]
    if settings.shape_features:
        by_port = options.layouts.reshape(-1, schema.PORTS, schema.MAX_RANK)
        columns.append(option_features(groups.graph, groups.tensors[options.owners], by_port))
    return groups.mean(join(*columns))


def _ops_to_read(groups: Groups) -> Int[np.ndarray, " ops_read"]:
    slowest_first = np.argsort(-groups.op_seconds, kind="stable")
    first_of_group = np.unique(groups.of_op[slowest_first], return_index=True)[1]
    others = np.delete(slowest_first, first_of_group)
    return np.r_[slowest_first[first_of_group], others[: max(0, OPS_READ - len(first_of_group))]]


def _without_hubs(graph: Graph) -> Graph:
    is_hub = np.bincount(graph.edges.ravel()) > MAX_DEGREE
    return replace(graph, edges=graph.edges[~is_hub[graph.edges].any(axis=1)])
