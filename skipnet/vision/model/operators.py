"""Convolutions, pools and activations, in floats or on bytes, as each back end runs them best."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Num

from runkit import backend
from skipnet.vision.model.graph import Activation, Node

ACTIVATIONS: dict[Activation | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "silu": jax.nn.silu,
    "hard_swish": jax.nn.hard_swish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "sigmoid": jax.nn.sigmoid,
    "hard_sigmoid": jax.nn.hard_sigmoid,
}
RESPONSIVE: dict[Activation | None, tuple[float, float]] = {
    None: (-np.inf, np.inf),
    "relu": (0, np.inf),
    "relu6": (0, 6),
    "silu": (-7, np.inf),
    "hard_swish": (-3, np.inf),
    "gelu": (-3.5, np.inf),
    "sigmoid": (-7, 7),
    "hard_sigmoid": (-3, 3),
}
"""Beyond these inputs, an activation's output changes by under 0.01."""


def convolve(x: Num[Array, "..."], weight: Any, node: Node, zero: Any = 0) -> Any:
    """In float32 or int32. `zero` is the value that pads."""
    side, groups = len(weight), x.shape[-1] // weight.shape[2]
    result = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
    # Left to itself, a TPU multiplies float32 in bfloat16.
    precision = "highest" if x.dtype == jnp.float32 else None
    choices = backend.current()
    has_kernel = x.dtype != jnp.int8 or choices.native_int8_convolution
    fast = side > choices.widest_kernel_as_matmul and (groups == 1 or choices.grouped_convolution)
    if has_kernel and fast:
        # The gradient of a convolution needs operands and a result of one type.
        widened = x.dtype == jnp.int8 or choices.sums_convolutions_in_float32
        return jax.lax.conv_general_dilated(
            _padded(x, node.margins(side), zero),
            weight,
            (node.stride, node.stride),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
            precision=precision,
            preferred_element_type=result if widened else x.dtype,
        ).astype(result)
    windows = _windows(x, side, node, zero)
    if weight.shape[2:] == (1, groups):
        taps = weight.reshape(-1, groups).astype(result)
        return sum(window.astype(result) * taps[tap] for tap, window in enumerate(windows))
    multiply = functools.partial(jnp.einsum, precision=precision, preferred_element_type=result)
    places, matrix = windows[0].shape[:3], weight.reshape(-1, weight.shape[-1])
    if groups == 1:
        columns = jnp.concatenate(windows, axis=-1).reshape(-1, len(matrix))
        return multiply("pi,io->po", columns, matrix).reshape(*places, -1)
    columns = jnp.concatenate([x.reshape(-1, groups, weight.shape[2]) for x in windows], axis=-1)
    y = multiply("pgi,igo->pgo", columns, matrix.reshape(len(matrix), groups, -1))
    return y.reshape(*places, -1)


def response(weight: Any, channels: Any) -> Any:
    """Each filter's output where every position holds `channels`, in NumPy or in JAX."""
    taps = weight.sum((0, 1))
    by_group = channels.reshape(-1, len(taps)).T
    return (by_group[..., None] * taps.reshape(*by_group.shape, -1)).sum(0).reshape(-1)


def max_pool(x: Num[Array, "..."], node: Node) -> Array:
    lowest = np.array(jnp.iinfo(x.dtype).min if x.dtype == jnp.int8 else -np.inf, x.dtype)
    if backend.current().widest_kernel_as_matmul < node.window:
        window, strides = ((1, side, side, 1) for side in (node.window, node.stride))
        padded = _padded(x, node.margins(node.window), lowest)
        return jax.lax.reduce_window(padded, lowest, jax.lax.max, window, strides, "VALID")
    return functools.reduce(jnp.maximum, _windows(x, node.window, node, lowest))


def average_pool(x: Array, node: Node) -> Array:
    """Padding does not count."""
    ones = jnp.ones((1, *x.shape[1:3], 1))
    totals, counts = (sum(_windows(each, node.window, node, 0)) for each in (x, ones))
    return jnp.divide(totals, counts)


def _windows(x: Array, side: int, node: Node, fill: Any) -> list[Array]:
    padded, stride = _padded(x, node.margins(side), fill), node.stride
    images, height, width, channels = padded.shape
    return [
        jax.lax.slice(
            padded,
            (0, i, j, 0),
            (images, height - side + 1 + i, width - side + 1 + j, channels),
            (1, stride, stride, 1),
        )
        for i in range(side)
        for j in range(side)
    ]


def _padded(x: Array, margins: tuple[int, int], fill: Any) -> Array:
    return jnp.pad(x, [(0, 0), margins, margins, (0, 0)], constant_values=fill)
