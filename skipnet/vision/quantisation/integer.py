"""Inference on integers: what the ONNX file holds, and the same arithmetic in JAX."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8, Int32

from skipnet.vision.model.graph import IMAGE, Graph, Node
from skipnet.vision.model.quantiser import Quantisation, QuantParams
from skipnet.vision.model.resnet import Maps, ResNet, convolve, max_pool

SHIFT = 128
"""Activations count from 0 to 255, but XLA multiplies signed bytes."""


class IntegerConv(NamedTuple):
    weight: Int8[np.ndarray, "side side inputs outputs"]
    bias: Int32[np.ndarray, " outputs"]
    unit: Float[np.ndarray, " outputs"]
    """The value of 1 in the accumulator."""


def integer_convs(network: ResNet, quantisation: Quantisation) -> dict[str, IntegerConv]:
    """In NumPy, since every pruned shape would compile a program for one use."""
    arrays, convs = jax.device_get(network.arrays), {}
    for node in network.graph.convolutions():
        (weight, bias), params = arrays[node.name], quantisation.weights[node.name]
        integers, accumulator = params.quantise(weight), quantisation.bias_params(node)
        bias = quantisation.corrected(node, bias, params.dequantise(integers) - weight)
        bias = accumulator.quantise(bias).astype(np.int32)
        convs[node.name] = IntegerConv(integers.astype(np.int8), bias, accumulator.scale)
    return convs


@partial(jax.jit, static_argnums=0)
def integer_logits(
    graph: Graph, convs: dict[str, IntegerConv], quantisers: dict[str, QuantParams], images: Maps
) -> Float[Array, "images classes"]:
    """int8 products with int32 sums. Only the rescaling between layers is in float32."""

    def stored(name: str, values: Array) -> Array:
        return (quantisers[name].quantise(values) - SHIFT).astype(jnp.int8)

    def values(name: str, x: Array) -> Array:
        return quantisers[name].dequantise(x.astype(jnp.float32) + SHIFT)

    def step(node: Node, x: Array, residual: Array | None) -> Array:
        if node.op == "max_pool":
            return max_pool(x)
        if node.op == "mean_pool":
            return stored(node.name, values(node.source, x).mean((1, 2), keepdims=True))
        weight, bias, unit = convs[node.name]
        zero = (quantisers[node.source].zero - SHIFT).astype(jnp.int32)
        sums = convolve(x, weight, node.stride, zero.astype(jnp.int8))
        # After a ReLU the zero point is the lowest integer, so storing applies it.
        y = stored(node.branch, (sums + bias - zero * weight.sum((0, 1, 2), jnp.int32)) * unit)
        if node.residual is None or residual is None:
            return y
        return stored(node.name, values(node.branch, y) + values(node.residual, residual))

    return values(graph[-1].name, graph.walk(stored(IMAGE, images), step))[:, 0, 0]
