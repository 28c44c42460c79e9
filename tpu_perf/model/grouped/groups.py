"""A graph's tied groups, and means over their ops."""

from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph
from tpu_perf.distinct import distinct
from tpu_perf.model.ports import NO_TENSOR, op_seconds, port_tensors
from tpu_perf.model.states import expand
from tpu_perf.results import GroupDescription


class Groups:
    """Options are numbered group after group, as a file's are op after op."""

    def __init__(self, graph: Graph) -> None:
        assert graph.options is not None
        self.graph, self.op_options = graph, graph.options
        ops = np.arange(len(graph.options.nodes))
        self.of_op, self.leaders = distinct(ops if graph.groups is None else graph.groups)
        """Each op's group, and an op whose choice stands for each group's."""
        self.sizes = graph.options.sizes[self.leaders]
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.owners, place = expand(self.sizes)
        self.leading_options = graph.options.starts[self.leaders][self.owners] + place

        self.ports = _kernel_last(graph, port_tensors(graph, graph.options.nodes))
        self.tensors = np.where(self.ports == NO_TENSOR, self.ports[:, :1], self.ports)
        moving, self.compute_seconds = op_seconds(graph, self.tensors).T
        self.op_seconds = np.maximum(moving, self.compute_seconds)
        """Each op's roofline time."""
        self.seconds = np.bincount(self.of_op, self.op_seconds)

        op, place = expand(graph.options.sizes)
        self._members = sparse.csr_array(
            (np.ones(len(op)), (self.starts[self.of_op[op]] + place, np.arange(len(op))))
        )
        self._weights = (self.op_seconds / self.seconds[self.of_op])[op, None]

    def total(self, values: Float[np.ndarray, "op_options n"]) -> Float[np.ndarray, "options n"]:
        return self._members @ values

    def mean(self, values: Float[np.ndarray, "op_options n"]) -> Float[np.ndarray, "options n"]:
        """Each op counts in proportion to its roofline time."""
        return self._members @ (values * self._weights)

    @cached_property
    def slot_values(self) -> Int[np.ndarray, "options 3"]:
        """Options share a number at a port when they give all of a group's ops one layout there."""
        digits = (schema.MAX_RANK + 1) ** np.arange(schema.MAX_RANK)
        layouts = (self.op_options.layouts.reshape(-1, schema.PORTS, schema.MAX_RANK) + 1) @ digits
        # Whole numbers, and so small that float64 sums them exactly.
        weights = np.random.default_rng(0).integers(1, 1 << 20, len(self.of_op))
        keys = self.total(layouts * weights[self.op_options.owners, None])
        return np.column_stack([distinct(np.c_[self.owners, key]).ids for key in keys.T])

    def indicators(self, options: Int[np.ndarray, "configs groups"]) -> sparse.csr_array:
        """A row for each config, with a 1 at each of its options."""
        rows = np.arange(0, options.size + 1, options.shape[1])
        shape = len(options), len(self.owners)
        return sparse.csr_array((np.ones(options.size), options.ravel(), rows), shape)

    def described(self, group: int, option: int) -> GroupDescription:
        """A group for a report, with the shape of its slowest op and that op's layouts."""
        ops = np.flatnonzero(self.of_op == group)
        slowest, nodes = ops[self.op_seconds[ops].argmax()], self.op_options.nodes
        kinds, counts = np.unique(self.graph.opcodes[nodes[ops]], return_counts=True)
        ops_by_kind = (f"{n} {schema.OPCODE_NAMES[k]}" for k, n in zip(kinds, counts, strict=True))
        layouts = self.op_options.layouts[self.op_options.starts[slowest] + option]
        slots = ("".join(map(str, slot[slot >= 0])) for slot in layouts.reshape(schema.PORTS, -1))
        sizes = self.graph.dimensions[nodes[slowest]]
        return {
            "name": f"group {group} ({', '.join(ops_by_kind)})",
            "nodes": nodes[ops].tolist(),
            "shape": sizes[sizes > 0].astype(int).tolist(),
            "layouts": " ".join(slot or "-" for slot in slots),
        }


def _kernel_last(graph: Graph, ports: Int[np.ndarray, "ops 3"]) -> Int[np.ndarray, "ops 3"]:
    """A convolution's window tells its kernel from its input where their other axes do not."""
    features = graph.features[ports[:, 0]]
    window = features[:, schema.WINDOW_ELEMENTS]
    axes = features[:, [schema.CONV_BATCH_AXIS[2], schema.CONV_FEATURE_AXIS[2]]]
    axes = axes.clip(0, schema.MAX_RANK - 1).astype(int)
    left, right = (
        np.isclose(graph.elements[t], window * graph.dimensions[t[:, None], axes].prod(axis=1))
        for t in ports[:, 1:].T
    )
    swap = (graph.opcodes[ports[:, 0]] == schema.OPCODE["convolution"]) & left & ~right
    return np.where(swap[:, None], ports[:, [0, 2, 1]], ports)
