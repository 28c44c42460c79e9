"""Inputs that describe a tensor. All scales are fixed, so none depends on the training data."""

import numpy as np
from jaxtyping import Float, Int

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph

type Features = Float[np.ndarray, "rows features"]

# Roughly one TPU v3 core. The networks learn a factor on the times that these give.
BYTES_PER_SECOND = 600e9
FLOPS_PER_SECOND = 60e12
LAUNCH_SECONDS = 1e-7

_REGISTER = np.array([schema.LANES, schema.SUBLANES])
_FLAGS_AND_AXES = np.r_[
    : schema.ELEMENT_TYPE.stop, schema.AXES_ATTRIBUTE, schema.CONV_AXES, schema.LAYOUT
]
_COLUMN_SCALES = np.full(schema.NODE_FEATURES, 1 / 8, np.float32)
_COLUMN_SCALES[_FLAGS_AND_AXES] = 1 / 2


def join(*columns: np.ndarray) -> Features:
    """Columns and matrices side by side, in float32."""
    return np.column_stack(columns).astype(np.float32, copy=False)


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.sign(values) * np.log2(1 + abs(values))


def one_hot(values: np.ndarray, classes: int) -> np.ndarray:
    return values[:, None] == np.arange(classes)


def transfer_seconds(size: np.ndarray) -> np.ndarray:
    return LAUNCH_SECONDS + size / BYTES_PER_SECOND


def stored_features(graph: Graph, nodes: np.ndarray) -> Features:
    """The file's 140 columns, less the parameter number: it names a node but says nothing of it."""
    rows = graph.features[nodes]
    rows[:, schema.PARAMETER_NUMBER] = 0
    return rows


def node_features(graph: Graph, nodes: np.ndarray, degrees: np.ndarray, shapes: bool) -> Features:
    stored = signed_log(stored_features(graph, nodes)) * _COLUMN_SCALES
    extra = [tensor_features(graph, nodes, graph.layouts[nodes, :2])] if shapes else []
    return join(stored, signed_log(degrees[nodes]) / 4, *extra)


def minor_sizes(
    graph: Graph, tensors: np.ndarray, minor: Int[np.ndarray, "rows 2"]
) -> Float[np.ndarray, "rows 2"]:
    """The sizes of the axes that go in the lanes and the sublanes; 1 where there is no axis."""
    return np.where(minor < 0, 1, np.maximum(graph.dimensions[tensors[:, None], minor], 1))


def padding_of(sizes: Float[np.ndarray, "rows 2"]) -> Float[np.ndarray, "rows 2"]:
    """The factor by which the lanes' and the sublanes' axes grow to fill whole registers."""
    return np.ceil(sizes / _REGISTER) * _REGISTER / sizes


def tensor_features(
    graph: Graph, tensors: np.ndarray, minor: Int[np.ndarray, "rows 2"]
) -> Features:
    """How tensors fill a TPU's 8 x 128 registers when `minor` are their most minor axes."""
    sizes = minor_sizes(graph, tensors, minor)
    padding = np.log2(padding_of(sizes))
    from_last = graph.ranks[tensors, None] - 1 - minor
    return join(
        np.log2(sizes) / 8,
        sizes % _REGISTER / _REGISTER,
        np.minimum(sizes / _REGISTER, 1),
        padding / 2,
        padding.sum(axis=1) / 2,
        np.log2(graph.bytes[tensors]) / 4 - 5,
        from_last == 0,
        from_last == 1,
        minor == 0,
    )
