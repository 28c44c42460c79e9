"""Finds the pairs of configurable nodes whose layouts must agree, or else cost a copy.

A port is a configurable node's output or one of its two operands. Layouts travel unchanged through
elementwise and other rank-preserving ops, and permuted through transposes, for any distance.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph
from tpu_perf.distinct import distinct
from tpu_perf.model.features import Features, join, one_hot, signed_log
from tpu_perf.model.ports import NO_TENSOR, port_features
from tpu_perf.model.states import Neighbours

FLOW, MERGE, SIBLING = KINDS = range(3)
"""An output reaches an operand; two outputs meet in one op; two operands read one tensor."""

_IDENTITY = np.arange(schema.MAX_RANK, dtype=np.int8)
_BARRIER_NAMES = "bitcast call conditional custom-call fusion gather get-tuple-element tuple while"
_BARRIERS = [schema.OPCODE[name] for name in f"{_BARRIER_NAMES} convolution dot reshape".split()]


class Links(NamedTuple):
    kinds: Int[np.ndarray, " links"]
    tensors: Int[np.ndarray, " links"]
    """The tensor that a disagreement would copy."""
    distances: Int[np.ndarray, " links"]
    ends: Int[np.ndarray, "links 2"]
    """Positions among the configurable nodes."""
    ports: Int[np.ndarray, "links 2"]
    axes: Int[np.ndarray, "links 2 6"]
    """Renames each port's axes so that the same axis has the same name at both ends."""


def find_links(graph: Graph, tensors: Int[np.ndarray, "configurable 3"]) -> Links:
    position = np.full(len(graph.opcodes), -1)
    position[tensors[:, 0]] = np.arange(len(tensors))
    trace = _Trace(graph, position >= 0)
    origin = position[trace.sources]

    readers, ports = np.nonzero((tensors[:, 1:] != NO_TENSOR) & (graph.ranks[tensors[:, 1:]] > 1))
    read = tensors[readers, ports + 1]
    order = np.argsort(trace.sources[read], kind="stable")
    read = read[order]
    operands = _Ends(readers[order], ports[order] + 1, trace.axes[read], trace.distances[read])

    fed = origin[read] >= 0
    flows = _link(FLOW, read[fed], _Ends.outputs(origin[read[fed]]), operands.take(fed))

    pairs = np.flatnonzero(trace.sources[read[:-1]] == trace.sources[read[1:]])
    siblings = _link(SIBLING, read[pairs], operands.take(pairs), operands.take(pairs + 1))

    ops, others = trace.edges.T
    meets = (origin[ops] != origin[others]) & (origin[ops] >= 0) & (origin[others] >= 0)
    ops, others = ops[meets], others[meets]
    renaming = np.take_along_axis(trace.axes[ops], np.argsort(trace.axes[others], axis=1), axis=1)
    arriving = _Ends.outputs(origin[others])._replace(
        axes=renaming, distances=trace.distances[ops] + trace.distances[others]
    )
    merges = _link(MERGE, others, arriving, _Ends.outputs(origin[ops]))
    return Links(*map(np.concatenate, zip(flows, siblings, merges, strict=True)))


def link_features(
    graph: Graph,
    link: Links,
    tensors: Int[np.ndarray, "rows 2"],
    asked: Int[np.ndarray, "rows 2 2"],
) -> Features:
    """Both ends' padding, and whether they agree, when they ask for the given minor axes."""
    columns, renamed = [], []
    for end in range(2):
        minor, features = port_features(graph, tensors[:, end], asked[:, end])
        renamed.append(np.take_along_axis(link.axes[:, end], minor, axis=1))
        columns += [features, one_hot(link.ports[:, end], schema.PORTS)]
    agree = renamed[0] == renamed[1]
    return join(
        *columns,
        2 * agree,
        2 * agree.all(axis=1),
        renamed[0] == renamed[1][:, ::-1],
        one_hot(link.kinds, len(KINDS)),
        signed_log(link.distances) / 2,
    )


class _Ends(NamedTuple):
    nodes: np.ndarray
    ports: np.ndarray
    axes: np.ndarray
    distances: np.ndarray

    @classmethod
    def outputs(cls, nodes: np.ndarray) -> "_Ends":
        zeros = np.zeros_like(nodes)
        return cls(nodes, zeros, np.tile(_IDENTITY, (len(nodes), 1)), zeros)

    def take(self, rows: np.ndarray) -> "_Ends":
        return _Ends(*(column[rows] for column in self))


def _link(kind: int, tensors: np.ndarray, first: _Ends, second: _Ends) -> Links:
    """One link for each pair of ports, however many paths join them."""
    ends, ports, axes, distances = (
        np.stack(pair, axis=1) for pair in zip(first, second, strict=True)
    )
    links = Links(np.full(len(tensors), kind), tensors, distances.sum(axis=1), ends, ports, axes)
    kept = distinct(np.column_stack([ends, ports, first.axes, second.axes])).examples
    return Links(*(column[kept] for column in links))


class _Trace:
    """Where each tensor's layout comes from: the nearest configurable output, if one reaches it."""

    def __init__(self, graph: Graph, configurable: np.ndarray) -> None:
        count = len(graph.opcodes)
        consumers, producers = graph.edges.T
        follows = ~configurable & ~np.isin(graph.opcodes, _BARRIERS) & (graph.ranks > 1)
        self.edges = graph.edges[
            follows[consumers] & (graph.ranks[consumers] == graph.ranks[producers])
        ]
        self.sources = np.arange(count)
        self.distances = np.zeros(count, int)
        self.axes = np.tile(_IDENTITY, (count, 1))
        """For each axis of a tensor, the axis of its source."""

        self._permutations = _permutations(graph)
        users, used = self.edges.T
        self._users = Neighbours(count, users, used, directions=np.ones_like(used))
        self._reached = np.zeros(count, bool)
        self._spread(np.flatnonzero(configurable))
        self._spread(np.setdiff1d(self.edges[:, 1], self.edges[:, 0]))

    def _spread(self, frontier: np.ndarray) -> None:
        frontier = frontier[~self._reached[frontier]]
        while len(frontier):
            self._reached[frontier] = True
            positions, edges = self._users.incoming(frontier)
            users, first = np.unique(self._users.senders[edges], return_index=True)
            new = ~self._reached[users]
            parents, frontier = frontier[positions[first[new]]], users[new]
            self.sources[frontier] = self.sources[parents]
            self.distances[frontier] = self.distances[parents] + 1
            self.axes[frontier] = self.axes[parents[:, None], self._permutations[frontier]]


def _permutations(graph: Graph) -> Int[np.ndarray, "nodes 6"]:
    """For each axis of a node's output, the axis of its operand."""
    permutations = np.tile(_IDENTITY, (len(graph.opcodes), 1))
    nodes = np.flatnonzero(graph.opcodes == schema.OPCODE["transpose"])
    stated = graph.features[nodes, schema.AXES_ATTRIBUTE].clip(0, schema.MAX_RANK - 1)
    permutations[nodes] = np.where(graph.ranks[nodes, None] > _IDENTITY, stated, _IDENTITY)
    return permutations
