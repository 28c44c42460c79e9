"""The graph whose nodes' costs add up to a runtime, and the states its nodes can start in.

Its nodes are the configurable ops and the links between them (or, for the paper's model, all ops).
A node's first state depends on the options of at most two ops, so a table lists them all.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import block_diag

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph, LayoutOptions
from tpu_perf.distinct import distinct
from tpu_perf.model.context import Context, number_context
from tpu_perf.model.features import Features, join, signed_log, transfer_seconds
from tpu_perf.model.per_node.links import Links, find_links, link_features
from tpu_perf.model.ports import NO_TENSOR, op_seconds, option_features, port_tensors
from tpu_perf.model.states import Neighbours, expand
from tpu_perf.settings import ModelSettings

MAX_INCOMING_LINKS = 4
"""An op gets messages from its nearest links only, since its states multiply with each one."""
NO_OP = -1


class FirstStates(NamedTuple):
    features: Features
    anchors: Int[np.ndarray, "states 3"]
    """Context states: of an op and its operands, or of a link's two ops and its tensor."""
    seconds: Float[np.ndarray, " states"]
    """A rough cost, which the network scales."""


class _Nodes(NamedTuple):
    """Some nodes of the cost graph."""

    ops: Int[np.ndarray, "nodes 2"]
    table: Int[np.ndarray, " entries"]
    """Node after node, the state for each pair of those two ops' options."""
    states: FirstStates


class CostGraph:
    def __init__(self, graph: Graph, settings: ModelSettings) -> None:
        assert graph.options is not None
        self._graph, self._options, self._settings = graph, graph.options, settings
        self._sizes = np.r_[graph.options.sizes, 1]  # NO_OP has a single option.
        ports = port_tensors(graph, graph.options.nodes)
        self._tensors = np.where(ports == NO_TENSOR, ports[:, :1], ports)

        self.context: Context
        if settings.graph == "links":
            links = find_links(graph, ports)
            wanted = np.r_[self._tensors.ravel(), links.tensors]
            self.context, self._context_of = number_context(graph, wanted, settings)
            self.neighbours = _link_neighbours(len(ports), links)
            parts = self._op_nodes(), self._link_nodes(links)
        else:
            every = np.arange(len(graph.opcodes))
            self.context, self._context_of = number_context(graph, every, settings)
            fixed = np.setdiff1d(every, graph.options.nodes)
            position = np.argsort(np.r_[graph.options.nodes, fixed])
            self.neighbours = Neighbours.both_ways(len(every), position[graph.edges])
            parts = self._op_nodes(), self._fixed_nodes(fixed)

        ops, others = parts
        self.states = FirstStates(
            block_diag(ops.states.features, others.states.features),
            np.r_[ops.states.anchors, others.states.anchors].astype(np.int32),
            np.r_[ops.states.seconds, others.states.seconds].astype(np.float32),
        )
        self.ops = np.r_[ops.ops, others.ops]
        """The one or two configurable ops that each node depends on."""
        self._table = np.r_[ops.table, others.table + len(ops.states.seconds)].astype(np.int32)
        del self._graph, self._context_of  # Training keeps a cost graph for every file.

    def first_states(
        self, choices: Int[np.ndarray, "configs configurable"]
    ) -> Int[np.ndarray, "nodes configs"]:
        by_op = np.zeros((len(self._sizes), len(choices)), np.uint16)
        by_op[:-1] = choices.T
        sizes = self._sizes[self.ops]
        entries = sizes.prod(axis=1)
        within = by_op[self.ops[:, 0]] * sizes[:, 1:].astype(np.uint16) + by_op[self.ops[:, 1]]
        return self._table[(np.cumsum(entries) - entries)[:, None] + within]

    def _op_nodes(self) -> _Nodes:
        options, settings = self._options, self._settings
        owners = options.owners
        anchors = self._context_of[self._tensors[owners]]
        degrees = self.neighbours.degrees[owners]
        frequency = (
            _log_frequency(options) if settings.candidate_frequency else np.zeros(len(owners))
        )
        table, rows = distinct(np.column_stack([anchors, options.layouts, degrees, frequency]))

        tensors, layouts = self._tensors[owners[rows]], options.layouts[rows]
        columns = [(layouts + 1) / 3, frequency[rows] / 2, signed_log(degrees[rows]) / 2]
        if settings.shape_features:
            by_port = layouts.reshape(-1, schema.PORTS, schema.MAX_RANK)
            columns.append(option_features(self._graph, tensors, by_port))
        seconds = op_seconds(self._graph, tensors).max(axis=1)
        ops = np.column_stack([np.full(len(options.nodes), NO_OP), np.arange(len(options.nodes))])
        return _Nodes(ops, table, FirstStates(join(*columns), anchors[rows], seconds))

    def _link_nodes(self, links: Links) -> _Nodes:
        options = self._options
        tensors = self._tensors[links.ends, links.ports]
        anchors = self._context_of[np.column_stack([options.nodes[links.ends], links.tensors])]
        traits = anchors, self._context_of[tensors], links.kinds, links.distances, links.ports
        alike = distinct(np.column_stack([*traits, links.axes[:, 0], links.axes[:, 1]])).ids

        sizes = options.sizes[links.ends]
        link, within = expand(sizes.prod(axis=1))
        chosen = options.starts[links.ends][link] + np.column_stack(
            np.divmod(within, sizes[link, 1])
        )
        # A link sees only the two most minor axes at its own ports: a handful of states.
        minor = options.layouts.reshape(-1, schema.PORTS, schema.MAX_RANK)[:, :, :2]
        packed = np.ascontiguousarray(minor).view(np.int16)[chosen, links.ports[link], 0]
        table, rows = distinct(np.column_stack([alike[link], packed.view(np.int32)]))

        link, asked = link[rows], minor[chosen[rows], links.ports[link[rows]]]
        if self._settings.shape_features:
            taken = Links(*(column[link] for column in links))
            features = link_features(self._graph, taken, tensors[link], asked)
        else:
            features = join(asked[:, 0] / 3, asked[:, 1] / 3)
        seconds = transfer_seconds(self._graph.bytes[links.tensors[link]])
        return _Nodes(links.ends, table, FirstStates(features, anchors[link], seconds))

    def _fixed_nodes(self, nodes: np.ndarray) -> _Nodes:
        table, rows = distinct(self._context_of[nodes])
        states = FirstStates(
            np.ones((len(rows), 1), np.float32),
            np.repeat(self._context_of[nodes[rows], None], schema.PORTS, axis=1),
            transfer_seconds(self._graph.bytes[nodes[rows]]),
        )
        return _Nodes(np.full((len(nodes), 2), NO_OP), table, states)


def _log_frequency(options: LayoutOptions) -> np.ndarray:
    """Each option's log frequency over an even share, in half bits so that nodes can share it."""
    return np.round(2 * np.log2(options.frequency * options.sizes[options.owners])) / 2


def _link_neighbours(ops: int, links: Links) -> Neighbours:
    """Each link lies between its ends: first end -> link -> second end."""
    count = len(links.kinds)
    ends, between = links.ends.T.ravel(), np.tile(ops + np.arange(count), 2)
    side = np.repeat([0, 1], count)
    nearest = np.lexsort([np.tile(links.distances, 2), np.tile(links.kinds, 2), ends])
    kept = nearest[expand(np.bincount(ends, minlength=ops))[1] < MAX_INCOMING_LINKS]
    return Neighbours(
        ops + count,
        senders=np.r_[ends, between[kept]],
        receivers=np.r_[between, ends[kept]],
        directions=np.r_[side, 1 - side[kept]],
    )
