"""Inputs that describe a layout option or a link, and a first guess at what each costs."""

import numpy as np
from jaxtyping import Float, Int

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph
from tpu_perf.model import links
from tpu_perf.model.features import (
    FLOPS_PER_SECOND,
    LAUNCH_SECONDS,
    Features,
    join,
    minor_sizes,
    one_hot,
    signed_log,
    tensor_features,
    transfer_seconds,
)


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
        minor, features = _port(graph, tensors[:, port], layouts[:, port, :2])
        role_axes = schema.CONV_BATCH_AXIS[port], schema.CONV_FEATURE_AXIS[port]
        columns += [features]
        columns += [is_convolution & (minor == graph.features[nodes, at, None]) for at in role_axes]
        sizes.append(minor_sizes(graph, tensors[:, port], minor))
    for first, second in ((0, 1), (0, 2), (1, 2)):
        columns += [sizes[first] == sizes[second], sizes[first] == sizes[second][:, ::-1]]
    moving, computing = op_seconds(graph, tensors).T
    shares = graph.bytes[tensors] / graph.bytes[tensors].sum(axis=1, keepdims=True)
    return join(*columns, np.log2(computing / moving) / 2, shares, np.log2(shares) / 4)


def link_features(
    graph: Graph,
    link: links.Links,
    tensors: Int[np.ndarray, "rows 2"],
    asked: Int[np.ndarray, "rows 2 2"],
) -> Features:
    """Both ends' padding, and whether they agree, when they ask for the given minor axes."""
    columns, renamed = [], []
    for end in range(2):
        minor, features = _port(graph, tensors[:, end], asked[:, end])
        renamed.append(np.take_along_axis(link.axes[:, end], minor, axis=1))
        columns += [features, one_hot(link.ports[:, end], schema.PORTS)]
    agree = renamed[0] == renamed[1]
    return join(
        *columns,
        2 * agree,
        2 * agree.all(axis=1),
        renamed[0] == renamed[1][:, ::-1],
        one_hot(link.kinds, len(links.KINDS)),
        signed_log(link.distances) / 2,
    )


def _port(
    graph: Graph, tensors: np.ndarray, asked: Int[np.ndarray, "rows 2"]
) -> tuple[Int[np.ndarray, "rows 2"], Features]:
    """A port left to the compiler is described by the layout that its tensor already has."""
    untuned = graph.layouts[tensors, :2]
    specified = asked[:, :1] >= 0
    minor = np.where(specified, asked, untuned)
    return minor, join(tensor_features(graph, tensors, minor), specified, minor == untuned)
