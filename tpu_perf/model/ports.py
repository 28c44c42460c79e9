"""Inputs that describe a configurable op's ports: its output and its two operands."""

import numpy as np
from jaxtyping import Float, Int

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph
from tpu_perf.model.features import (
    FLOPS_PER_SECOND,
    LAUNCH_SECONDS,
    Features,
    join,
    minor_sizes,
    tensor_features,
    transfer_seconds,
)

NO_TENSOR = -1


def port_tensors(graph: Graph, nodes: np.ndarray) -> Int[np.ndarray, "configurable 3"]:
    """Each node and its two operands. The files lose operand order, so shapes decide it."""
    consumers, producers = graph.edges[np.lexsort(graph.edges.T[::-1])].T
    start, stop = (np.searchsorted(consumers, nodes, side) for side in ("left", "right"))
    producers = np.r_[producers, NO_TENSOR]
    first = np.where(stop > start, producers[start], NO_TENSOR)
    second = np.where(stop > start, producers[stop - 1], NO_TENSOR)
    swap = _fit(graph, nodes, second, first) > _fit(graph, nodes, first, second)
    first, second = np.where(swap, second, first), np.where(swap, first, second)
    second[graph.opcodes[nodes] == schema.OPCODE["reshape"]] = NO_TENSOR
    return np.column_stack([nodes, first, second])


def _fit(graph: Graph, nodes: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """How much of the output's shape these operands explain, in this order."""
    sizes = graph.dimensions

    def conv_size(tensors: np.ndarray, column: int) -> np.ndarray:
        axis = graph.features[nodes, column].clip(0, schema.MAX_RANK - 1).astype(int)
        return sizes[tensors, axis]

    batch, feature = schema.CONV_BATCH_AXIS, schema.CONV_FEATURE_AXIS
    convolution = [
        conv_size(left, batch[1]) == conv_size(nodes, batch[0]),
        conv_size(right, feature[2]) == conv_size(nodes, feature[0]),
        conv_size(left, feature[1]) == conv_size(right, batch[2]),
    ]
    # A dot's output ends with a free axis of the left operand, then one of the right.
    last = graph.ranks[nodes] - 1
    dot = [
        (sizes[left] == sizes[nodes, last - 1, None]).any(axis=1),
        (sizes[right] == sizes[nodes, last, None]).any(axis=1),
        sizes[left, graph.ranks[left] - 2] == sizes[nodes, last - 1],
        sizes[right, graph.ranks[right] - 1] == sizes[nodes, last],
    ]
    is_convolution = graph.opcodes[nodes] == schema.OPCODE["convolution"]
    return np.where(is_convolution, np.sum(convolution, axis=0), np.sum(dot, axis=0))


def op_seconds(graph: Graph, tensors: Int[np.ndarray, "rows 3"]) -> Float[np.ndarray, "rows 2"]:
    """The time to move an op's tensors, and the time to do its arithmetic."""
    nodes, _, right = tensors.T
    output, left_size, right_size = graph.elements[tensors].T
    axis = graph.features[nodes, schema.CONV_FEATURE_AXIS[2]].clip(0, schema.MAX_RANK - 1)
    convolution = output * right_size / np.maximum(graph.dimensions[right, axis.astype(int)], 1)
    # (batch m k)(batch k n)(batch m n) = batch (batch m k n)^2.
    is_batch = np.arange(schema.MAX_RANK) < graph.ranks[tensors].min(axis=1, keepdims=True) - 2
    batch = np.where(is_batch, np.maximum(graph.dimensions[nodes], 1), 1).prod(axis=1, dtype=float)
    dot = np.sqrt(output * left_size * right_size / batch)
    opcodes = graph.opcodes[nodes]
    multiplies = np.select(
        [opcodes == schema.OPCODE["convolution"], opcodes == schema.OPCODE["dot"]],
        [convolution, dot],
    )
    moving = transfer_seconds(graph.bytes[tensors].sum(axis=1))
    return np.column_stack([moving, LAUNCH_SECONDS + 2 * multiplies / FLOPS_PER_SECOND])


def option_features(
    graph: Graph, tensors: Int[np.ndarray, "rows 3"], layouts: Int[np.ndarray, "rows 3 6"]
) -> Features:
    """Each port's padding and the roles of its minor axes, and which ports' minor axes match."""
    nodes = tensors[:, 0]
    is_convolution = graph.opcodes[nodes, None] == schema.OPCODE["convolution"]
    columns, sizes = [], []
    for port in range(schema.PORTS):
        minor, features = port_features(graph, tensors[:, port], layouts[:, port, :2])
        role_axes = schema.CONV_BATCH_AXIS[port], schema.CONV_FEATURE_AXIS[port]
        columns += [features]
        columns += [is_convolution & (minor == graph.features[nodes, at, None]) for at in role_axes]
        sizes.append(minor_sizes(graph, tensors[:, port], minor))
    for first, second in ((0, 1), (0, 2), (1, 2)):
        columns += [sizes[first] == sizes[second], sizes[first] == sizes[second][:, ::-1]]
    moving, computing = op_seconds(graph, tensors).T
    shares = graph.bytes[tensors] / graph.bytes[tensors].sum(axis=1, keepdims=True)
    return join(*columns, np.log2(computing / moving) / 2, shares, np.log2(shares) / 4)


def port_features(
    graph: Graph, tensors: np.ndarray, asked: Int[np.ndarray, "rows 2"]
) -> tuple[Int[np.ndarray, "rows 2"], Features]:
    """A port left to the compiler is described by the layout that its tensor already has."""
    untuned = graph.layouts[tensors, :2]
    specified = asked[:, :1] >= 0
    minor = np.where(specified, asked, untuned)
    return minor, join(tensor_features(graph, tensors, minor), specified, minor == untuned)
