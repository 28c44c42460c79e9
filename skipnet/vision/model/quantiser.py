"""Affine quantisation of weights and activations, and its simulation in floats."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from skipnet.vision.model.graph import Node
from skipnet.vision.model.network import ConvNet, Hook, Maps, no_hook
from skipnet.vision.model.operators import response

LARGEST_WEIGHT = 64
"""An x86 CPU without VNNI adds pairs of products in 16 bits, which hold 2 * 255 * 64 at most."""


class QuantParams(NamedTuple):
    """A value is `scale * (integer - zero)`, for an integer from `low` to `high`.

    `zero` is the zero point. The bounds are arrays too, so that one program serves every width.
    """

    scale: Any
    zero: Any
    low: Any
    high: Any

    @classmethod
    def signed(cls, scale: np.ndarray, bits: int) -> "QuantParams":
        """Symmetric, for weights."""
        half = 2 ** (bits - 1)
        low, high = max(-half, -LARGEST_WEIGHT), min(half - 1, LARGEST_WEIGHT)
        return cls(*map(np.float32, (scale, 0, low, high)))

    @classmethod
    def over(cls, low: float, high: float, bits: int) -> "QuantParams":
        """For activations from `low` to `high`, a range that must hold 0."""
        scale = (high - low) / (steps := 2**bits - 1)
        return cls(*map(np.float32, (scale, round(-low / scale), 0, steps)))

    @property
    def bits(self) -> int:
        return int(self.high - self.low).bit_length()

    def quantise(self, x: Any) -> Any:
        """As floats, in NumPy or in JAX. Halves round to even, as in ONNX."""
        return ((x / self.scale).round() + self.zero).clip(self.low, self.high)

    def dequantise(self, integers: Any) -> Any:
        return (integers - self.zero) * self.scale

    def rounded(self, x: Any) -> Any:
        """The nearest value that an integer stands for."""
        return self.dequantise(self.quantise(x))

    def fake_quantise(self, x: Array) -> Array:
        """`rounded`, with a straight-through gradient that stops at the ends of the range."""
        inside = jnp.clip(x, self.dequantise(self.low), self.dequantise(self.high))
        return inside + jax.lax.stop_gradient(self.rounded(x) - inside)


class Quantisation(NamedTuple):
    weights: dict[str, QuantParams]
    """With a scale for each output channel."""
    activations: dict[str, QuantParams]
    """An output that has none stays in float. A few can have a scale for each channel."""
    means: dict[str, Any]
    """Of each convolution's input channels."""

    def bias_params(self, node: Node) -> QuantParams | None:
        """Those of the accumulator, unless the convolution reads floats."""
        if node.source not in self.activations:
            return None
        scale = self.activations[node.source].scale * self.weights[node.name].scale
        return QuantParams(scale, 0, -(2**30), 2**30)

    def corrected(self, node: Node, bias: Any, rounding: Any) -> Any:
        """The bias takes up the mean effect of the weight's rounding."""
        return bias - response(rounding, self.means[node.name])


def fake_quantised(network: ConvNet, quantisation: Quantisation | None) -> tuple[ConvNet, Hook]:
    """The network with rounded weights, and the hook that rounds its activations."""
    if quantisation is None:
        return network, no_hook

    def hook(name: str, maps: Maps) -> Maps:
        params = quantisation.activations.get(name)
        return maps if params is None else params.fake_quantise(maps)

    arrays = network.arrays
    for node in network.graph.convolutions():
        weight, bias = arrays[node.name]
        rounded = quantisation.weights[node.name].fake_quantise(weight)
        bias = quantisation.corrected(node, bias, rounded - weight)
        accumulator = quantisation.bias_params(node)
        arrays[node.name] = rounded, accumulator.fake_quantise(bias) if accumulator else bias
    return ConvNet(network.graph, arrays), hook


@jax.jit
def rounded_network(network: ConvNet, quantisation: Quantisation) -> ConvNet:
    return fake_quantised(network, quantisation)[0]
