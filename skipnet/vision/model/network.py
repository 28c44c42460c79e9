"""A CNN of any wiring and widths, with batch norm folded into its convolutions."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from skipnet.vision.model.graph import GATES, IMAGE, Graph, Node
from skipnet.vision.model.operators import ACTIVATIONS, average_pool, convolve, max_pool

type Maps = Float[Array, "images height width channels"]
type Hook = Callable[[str, Maps], Maps]
"""Sees each named output, and may change it."""


def no_hook(_: str, maps: Maps) -> Maps:
    return maps


class Conv(nnx.Module):
    def __init__(self, weight: Float[Any, "side side inputs outputs"], bias: Any) -> None:
        self.weight, self.bias = nnx.Param(weight), nnx.Param(bias)


class ConvNet(nnx.Module):
    def __init__(self, nodes: Iterable[Node], arrays: Mapping[str, tuple[Any, Any]]) -> None:
        """`arrays` holds each convolution's weight and bias."""
        self.graph = nnx.static(graph := Graph(nodes))
        self.convs = nnx.Dict({n.name: Conv(*arrays[n.name]) for n in graph.convolutions()})

    def __call__(self, images: Maps, hook: Hook = no_hook) -> Float[Array, "images classes"]:
        return self.maps(images, hook).mean((1, 2))

    def maps(self, images: Maps, hook: Hook = no_hook, dtype: Any = jnp.float32) -> Maps:
        """The last node's output. `dtype` is that of the products' operands."""
        arrays = self.arrays

        def step(node: Node, x: Maps, other: Maps | None) -> Maps:
            return apply(node, arrays.get(node.name), x, other, hook, dtype)

        return self.graph.walk(hook(IMAGE, images), step)

    @property
    def arrays(self) -> dict[str, tuple[Any, Any]]:
        """Each convolution's weight and bias, in NumPy or in JAX as they were given."""
        convs = ((node.name, self.convs[node.name]) for node in self.graph.convolutions())
        return {name: (conv.weight.get_value(), conv.bias.get_value()) for name, conv in convs}

    def rewired(self, nodes: Iterable[Node]) -> "ConvNet":
        """The same weights, under other wiring."""
        return ConvNet(nodes, self.arrays)

    def parameters(self) -> int:
        return sum(weight.size + bias.size for weight, bias in self.arrays.values())


def apply(
    node: Node,
    arrays: tuple[Array, Array] | None,
    x: Maps,
    other: Maps | None,
    hook: Hook = no_hook,
    dtype: Any = jnp.float32,
) -> Maps:
    """One node's output. Only a convolution has `arrays`."""
    if arrays is not None:
        x = convolve(x.astype(dtype), arrays[0].astype(dtype), node) + arrays[1]
    return finish(node, x, other, hook)


def finish(node: Node, x: Maps, other: Any, hook: Hook = no_hook) -> Maps:
    """All that a node does but convolve."""
    match node.op:
        case "conv" if other is not None:
            x = hook(node.branch, x) + other
        case "add":
            x += other
        case "gate":
            x *= other
        case "concat":
            x = jnp.concatenate([x, other], axis=-1)
        case "max_pool":
            x = max_pool(x, node)
        case "average_pool":
            x = average_pool(x, node)
        case "mean_pool":
            x = x.mean((1, 2), keepdims=True)
    if node.sum != node.name:
        x = hook(node.sum, x)
    if gate := GATES.get(node.activation):
        return hook(node.name, x * hook(node.gate, ACTIVATIONS[gate](x)))
    return hook(node.name, ACTIVATIONS[node.activation](x))
