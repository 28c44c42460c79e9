"""Inference on integers: what the ONNX file holds, and the same arithmetic in JAX."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8, Num

from skipnet.vision.model.graph import IMAGE, Graph, Node
from skipnet.vision.model.network import ConvNet, Maps, finish
from skipnet.vision.model.operators import convolve, max_pool
from skipnet.vision.model.quantiser import Quantisation, QuantParams

SHIFT = 128
"""Activations count from 0 to 255, but XLA multiplies signed bytes."""


class IntegerConv(NamedTuple):
    weight: Int8[np.ndarray, "side side inputs outputs"]
    bias: Num[np.ndarray, " outputs"]
    """In int32, or in float32 where the convolution reads floats."""
    unit: Float[np.ndarray, " outputs"]
    """The value of 1 in the accumulator."""


def integer_convs(network: ConvNet, quantisation: Quantisation) -> dict[str, IntegerConv]:
    """In NumPy, since every pruned shape would compile a program for one use."""
    arrays, convs = jax.device_get(network.arrays), {}
    for node in network.graph.convolutions():
        (weight, bias), params = arrays[node.name], quantisation.weights[node.name]
        integers, accumulator = params.quantise(weight), quantisation.bias_params(node)
        bias = quantisation.corrected(node, bias, params.dequantise(integers) - weight)
        unit = (accumulator or params).scale
        bias = accumulator.quantise(bias).astype(np.int32) if accumulator else bias / unit
        convs[node.name] = IntegerConv(integers.astype(np.int8), bias, unit)
    return convs


@partial(jax.jit, static_argnums=0)
def integer_logits(
    graph: Graph, convs: dict[str, IntegerConv], quantisers: dict[str, QuantParams], images: Maps
) -> Float[Array, "images classes"]:
    """int8 products with int32 sums. Only the rescaling between layers is in float32."""

    def stored(name: str, values: Array) -> Array:
        params = quantisers.get(name)
        return (params.quantise(values) - SHIFT).astype(jnp.int8) if params else values

    def values(name: str, x: Array) -> Array:
        params = quantisers.get(name)
        return params.dequantise(x.astype(jnp.float32) + SHIFT) if params else x

    def convolved(node: Node, x: Array) -> Array:
        weight, bias, unit = convs[node.name]
        if node.source not in quantisers:
            return (convolve(x, weight.astype(jnp.float32), node) + bias) * unit
        zero = (quantisers[node.source].zero - SHIFT).astype(jnp.int32)
        sums = convolve(x, weight, node, zero.astype(jnp.int8))
        return (sums + bias - zero * weight.sum((0, 1, 2), jnp.int32)) * unit

    def step(node: Node, x: Array, other: Array | None) -> Array:
        def rounded(name: str, y: Array) -> Array:
            return y if name == node.name else values(name, stored(name, y))

        if node.op == "max_pool" and node.activation is None:
            return max_pool(x, node)
        y = convolved(node, x) if node.op == "conv" else values(node.source, x)
        other = other if other is None else values(str(node.other), other)
        return stored(node.name, finish(node, y, other, rounded))

    return values(graph[-1].name, graph.walk(stored(IMAGE, images), step))[:, 0, 0]
