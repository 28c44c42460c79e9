"""A ResNet of any depth and widths, with batch norm folded into its convolutions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Num

from runkit import backend
from skipnet.vision.model.graph import Graph, Node, convolutions, positions, walk

type Maps = Float[Array, "images height width channels"]
type Edit = Callable[[str, Maps], Maps]
"""Sees each named output, and may change it."""
POOL_WINDOW = 3


def unedited(_: str, maps: Maps) -> Maps:
    return maps


class Conv(nnx.Module):
    def __init__(self, weight: Float[Any, "side side inputs outputs"], bias: Any) -> None:
        self.weight, self.bias = nnx.Param(weight), nnx.Param(bias)

    @property
    def arrays(self) -> tuple[Array, Array]:
        return self.weight.get_value(), self.bias.get_value()


class ResNet(nnx.Module):
    def __init__(self, graph: Graph, arrays: Mapping[str, tuple[Any, Any]]) -> None:
        """`arrays` holds each convolution's weight and bias."""
        self.graph = nnx.static(graph)
        self.convs = nnx.Dict({node.name: Conv(*arrays[node.name]) for node in convolutions(graph)})

    def __call__(self, images: Maps, edit: Edit = unedited) -> Float[Array, "images classes"]:
        return self.maps(images, edit).mean((1, 2))

    def maps(self, images: Maps, edit: Edit = unedited, dtype: Any = jnp.float32) -> Maps:
        """The last node's output. `dtype` is that of the products' operands."""
        arrays = self.arrays

        def step(node: Node, x: Maps, residual: Maps | None) -> Maps:
            return apply(node, arrays.get(node.name), x, residual, edit, dtype)

        return walk(self.graph, edit(self.graph[0].source, images), step)

    @property
    def arrays(self) -> dict[str, tuple[Any, Any]]:
        """Each convolution's weight and bias, in NumPy or in JAX as they were given."""
        return {node.name: self.convs[node.name].arrays for node in convolutions(self.graph)}

    def rewired(self, graph: Graph) -> "ResNet":
        return ResNet(graph, self.arrays)

    def parameters(self) -> int:
        return sum(weight.size + bias.size for weight, bias in self.arrays.values())

    def macs(self, size: int) -> int:
        """Multiply-accumulates for one square image."""
        places = positions(self.graph, size)
        return sum(places[name] * weight.size for name, (weight, _) in self.arrays.items())


def apply(
    node: Node,
    arrays: tuple[Array, Array] | None,
    x: Maps,
    residual: Maps | None,
    edit: Edit = unedited,
    dtype: Any = jnp.float32,
) -> Maps:
    if arrays is None:
        return edit(
            node.name, max_pool(x) if node.op == "max_pool" else x.mean((1, 2), keepdims=True)
        )
    y = convolve(x.astype(dtype), arrays[0].astype(dtype), node.stride) + arrays[1]
    if residual is not None:
        y = edit(node.branch, y) + residual
    return edit(node.name, jax.nn.relu(y) if node.relu else y)


def convolve(x: Num[Array, "..."], weight: Any, stride: int, padding: Any = 0) -> Any:
    """In float32 or int32, with half a kernel of `padding` on every side."""
    result = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
    # Left to itself, a TPU multiplies float32 in bfloat16.
    precision = "highest" if x.dtype == jnp.float32 else None
    choices = backend.current()
    has_kernel = x.dtype != jnp.int8 or choices.native_int8_convolution
    if has_kernel and len(weight) > choices.widest_kernel_as_matmul:
        # The gradient of a convolution needs operands and a result of one type.
        summed_in = (
            result if x.dtype == jnp.int8 or choices.sums_convolutions_in_float32 else x.dtype
        )
        return jax.lax.conv_general_dilated(
            _padded(x, len(weight), padding),
            weight,
            (stride, stride),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=precision,
            preferred_element_type=summed_in,
        ).astype(result)
    columns = jnp.concatenate(_windows(x, len(weight), stride, padding), axis=-1)
    matrix = weight.reshape(-1, weight.shape[-1])
    y = jnp.dot(
        columns.reshape(-1, len(matrix)), matrix, precision=precision, preferred_element_type=result
    )
    return y.reshape(*columns.shape[:3], -1)


def max_pool(x: Num[Array, "..."]) -> Array:
    """Of what follows a ReLU."""
    lowest = jnp.iinfo(x.dtype).min if x.dtype == jnp.int8 else 0
    return functools.reduce(jnp.maximum, _windows(x, POOL_WINDOW, 2, lowest))


def _windows(x: Array, side: int, stride: int, padding: Any) -> list[Array]:
    images, height, width, channels = x.shape
    padded = _padded(x, side, padding)
    return [
        jax.lax.slice(
            padded, (0, i, j, 0), (images, i + height, j + width, channels), (1, stride, stride, 1)
        )
        for i in range(side)
        for j in range(side)
    ]


def _padded(x: Array, side: int, padding: Any) -> Array:
    margin = side // 2, side // 2
    return jnp.pad(x, [(0, 0), margin, margin, (0, 0)], constant_values=padding)
