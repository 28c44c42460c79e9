"""A ResNet of any depth and widths, with batch norm folded into its convolutions."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Num

from runkit import backend
from skipnet.vision.model.graph import Graph, Node

type Maps = Float[Array, "images height width channels"]
type Hook = Callable[[str, Maps], Maps]
"""Sees each named output, and may change it."""
POOL_WINDOW = 3


def no_hook(_: str, maps: Maps) -> Maps:
    return maps


class Conv(nnx.Module):
    def __init__(self, weight: Float[Any, "side side inputs outputs"], bias: Any) -> None:
        self.weight, self.bias = nnx.Param(weight), nnx.Param(bias)


class ResNet(nnx.Module):
    def __init__(self, nodes: Iterable[Node], arrays: Mapping[str, tuple[Any, Any]]) -> None:
        """`arrays` holds each convolution's weight and bias."""
        self.graph = nnx.static(graph := Graph(nodes))
        self.convs = nnx.Dict({n.name: Conv(*arrays[n.name]) for n in graph.convolutions()})

    def __call__(self, images: Maps, hook: Hook = no_hook) -> Float[Array, "images classes"]:
        return self.maps(images, hook).mean((1, 2))

    def maps(self, images: Maps, hook: Hook = no_hook, dtype: Any = jnp.float32) -> Maps:
        """The last node's output. `dtype` is that of the products' operands."""
        arrays = self.arrays

        def step(node: Node, x: Maps, residual: Maps | None) -> Maps:
            return apply(node, arrays.get(node.name), x, residual, hook, dtype)

        return self.graph.walk(hook(self.graph[0].source, images), step)

    @property
    def arrays(self) -> dict[str, tuple[Any, Any]]:
        """Each convolution's weight and bias, in NumPy or in JAX as they were given."""
        convs = ((node.name, self.convs[node.name]) for node in self.graph.convolutions())
        return {name: (conv.weight.get_value(), conv.bias.get_value()) for name, conv in convs}

    def rewired(self, nodes: Iterable[Node]) -> "ResNet":
        """The same weights, under other wiring."""
        return ResNet(nodes, self.arrays)

    def parameters(self) -> int:
        return sum(weight.size + bias.size for weight, bias in self.arrays.values())


def apply(
    node: Node,
    arrays: tuple[Array, Array] | None,
    x: Maps,
    residual: Maps | None,
    hook: Hook = no_hook,
    dtype: Any = jnp.float32,
) -> Maps:
    """One node's output. A pool has no `arrays`."""
    if arrays is None:
        y = max_pool(x) if node.op == "max_pool" else x.mean((1, 2), keepdims=True)
        return hook(node.name, y)
    y = convolve(x.astype(dtype), arrays[0].astype(dtype), node.stride) + arrays[1]
    if residual is not None:
        y = hook(node.branch, y) + residual
    return hook(node.name, jax.nn.relu(y) if node.relu else y)


def convolve(x: Num[Array, "..."], weight: Any, stride: int, padding: Any = 0) -> Any:
    """In float32 or int32, with half a kernel of `padding` on every side."""
    result = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
    # Left to itself, a TPU multiplies float32 in bfloat16.
    precision = "highest" if x.dtype == jnp.float32 else None
    choices = backend.current()
    has_kernel = x.dtype != jnp.int8 or choices.native_int8_convolution
    if has_kernel and len(weight) > choices.widest_kernel_as_matmul:
        # The gradient of a convolution needs operands and a result of one type.
        widened = x.dtype == jnp.int8 or choices.sums_convolutions_in_float32
        return jax.lax.conv_general_dilated(
            _padded(x, len(weight), padding),
            weight,
            (stride, stride),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=precision,
            preferred_element_type=result if widened else x.dtype,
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
    if backend.current().widest_kernel_as_matmul < POOL_WINDOW:
        window, padded = (1, POOL_WINDOW, POOL_WINDOW, 1), _padded(x, POOL_WINDOW, lowest)
        start = np.array(lowest or -np.inf, x.dtype)
        return jax.lax.reduce_window(padded, start, jax.lax.max, window, (1, 2, 2, 1), "VALID")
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
