"""The integer grids of weights and activations, and a float network that behaves as if on them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from skipnet.vision.model.graph import Node, convolutions
from skipnet.vision.model.resnet import Edit, Maps, ResNet, unedited

LARGEST_WEIGHT = 64
"""An x86 CPU without VNNI adds pairs of products in 16 bits, which hold 2 * 255 * 64 at most."""


class QuantParams(NamedTuple):
    """A value is `scale * (integer - zero)`, for an integer from `low` to `high`.

    The bounds are arrays too, so that another bit width needs no new program.
    """

    scale: Any
    zero: Any
    low: Any
    high: Any

    @classmethod
    def signed(cls, scale: np.ndarray, bits: int) -> "QuantParams":
        """For weights."""
        half = 2 ** (bits - 1)
        return cls(
            *map(np.float32, (scale, 0, max(-half, -LARGEST_WEIGHT), min(half - 1, LARGEST_WEIGHT)))
        )

    @property
    def bits(self) -> int:
        return int(self.high - self.low).bit_length()

    def integers(self, x: Any) -> Any:
        """As floats, in NumPy or in JAX. Halves round to even, as in ONNX."""
        return ((x / self.scale).round() + self.zero).clip(self.low, self.high)

    def values(self, integers: Any) -> Any:
        return (integers - self.zero) * self.scale

    def nearest(self, x: Array) -> Array:
        """Its gradient passes straight through the rounding, and stops at the grid's ends."""
        inside = jnp.clip(x, self.values(self.low), self.values(self.high))
        return inside + jax.lax.stop_gradient(self.values(self.integers(x)) - inside)


class Quantisation(NamedTuple):
    weights: dict[str, QuantParams]
    """With a scale for each output channel."""
    activations: dict[str, QuantParams]
    means: dict[str, Any]
    """Of each convolution's input channels."""

    def bias_grid(self, node: Node) -> QuantParams:
        """That of the accumulator."""
        return QuantParams(
            self.activations[node.source].scale * self.weights[node.name].scale, 0, -(2**30), 2**30
        )

    def corrected(self, node: Node, bias: Any, rounding: Any) -> Any:
        """The bias takes up the mean effect of the weight's rounding."""
        return bias - self.means[node.name] @ rounding.sum((0, 1))

    def rounded(self, node: Node, weight: Array, bias: Array) -> tuple[Array, Array]:
        nearest = self.weights[node.name].nearest(weight)
        return nearest, self.bias_grid(node).nearest(self.corrected(node, bias, nearest - weight))


def simulated(network: ResNet, quantisation: Quantisation | None) -> tuple[ResNet, Edit]:
    """The network with rounded weights, and the edit that rounds its activations."""
    if quantisation is None:
        return network, unedited

    def edit(name: str, maps: Maps) -> Maps:
        return quantisation.activations[name].nearest(maps)

    arrays, nodes = network.arrays, convolutions(network.graph)
    rounded = {node.name: quantisation.rounded(node, *arrays[node.name]) for node in nodes}
    return ResNet(network.graph, rounded), edit


@jax.jit
def rounded_network(network: ResNet, quantisation: Quantisation) -> ResNet:
    return simulated(network, quantisation)[0]
