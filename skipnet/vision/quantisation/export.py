"""A model as an ONNX file, in float32 or as QuantizeLinear and DequantizeLinear pairs."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from skipnet.vision.model.channels import channel_groups
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import CLIPPING, IMAGE, Activation, Node
from skipnet.vision.model.quantiser import LARGEST_WEIGHT
from skipnet.vision.quantisation.integer import integer_convs

OPSET, IR_VERSION = 21, 10
"""The first with 4-bit tensors."""
LOGITS = "logits"
_OPERATORS = {
    "add": "Add",
    "gate": "Mul",
    "mean_pool": "GlobalAveragePool",
    "max_pool": "MaxPool",
    "average_pool": "AveragePool",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "hard_swish": "HardSwish",
    "gelu": "Gelu",
}


def to_onnx(model: Model) -> bytes:
    """Returns the contents of an ONNX file of `model`, with its preprocessing and class names."""
    writer, size, classes = _Writer(model), model.card.preprocessing.size, len(model.card.classes)
    maps = model.network.graph.walk(writer.quantised(IMAGE, IMAGE), writer.step)
    writer.nodes.append(helper.make_node("Flatten", [maps], [LOGITS]))
    image = helper.make_tensor_value_info(IMAGE, TensorProto.FLOAT, ["batch", 3, size, size])
    logits = helper.make_tensor_value_info(LOGITS, TensorProto.FLOAT, ["batch", classes])
    graph = helper.make_graph(writer.nodes, "classifier", [image], [logits], writer.constants)
    versions = {"ir_version": IR_VERSION, "opset_imports": [helper.make_opsetid("", OPSET)]}
    file = helper.make_model(graph, producer_name="skipnet", **versions)
    helper.set_model_props(file, model.card.metadata)
    return file.SerializeToString()


class _Writer:
    """Each method adds to the graph, and returns the name of its result.

    A runtime's integer kernels take one scale for a tensor. So an output that has one for each
    channel is stored divided by their `_spread`, which the convolutions round it absorb.
    """

    def __init__(self, model: Model) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._arrays, self._quantisation = model.network.arrays, model.quantisation
        self._activations = model.quantisation.activations if model.quantisation else {}
        self._groups = channel_groups(model.network)
        if model.quantisation:
            self._integers = integer_convs(model.network, model.quantisation)

    def step(self, node: Node, x: str, other: str | None) -> str:
        y = self._operator(node, x, other)
        if node.activation in CLIPPING and node.name in self._activations:
            return self.quantised(node.name, y)  # The ends of the range are the activation.
        if node.gate in self._activations:
            return self.quantised(
                node.name, self._gated_in_bytes(node, self.quantised(node.sum, y))
            )
        if node.sum != node.name:
            y = self._scaled(self.quantised(node.sum, y), self._spread(node.sum))
        y = self._scaled(self._activated(node.activation, y), 1 / self._spread(node.name))
        return self.quantised(node.name, y)

    def quantised(self, name: str, x: str) -> str:
        if (params := self._activations.get(name)) is None:
            return x
        scale_and_zero = np.float32(np.max(params.scale)), np.uint8(params.zero)
        integers = self._add("QuantizeLinear", x, *scale_and_zero)
        if params.bits < 8:
            integers = self._add("Clip", integers, np.uint8(params.low), np.uint8(params.high))
        return self._add("DequantizeLinear", integers, *scale_and_zero)

    def _operator(self, node: Node, x: str, other: str | None) -> str:
        side = len(self._arrays[node.name][0]) if node.op == "conv" else node.window
        pads = np.repeat(node.margins(side), 2).tolist()
        window = {"kernel_shape": [side] * 2, "strides": [node.stride] * 2, "pads": pads}
        match node.op:
            case "conv":
                if node.grouped:
                    inputs = self._arrays[node.name][0].shape[2]
                    window["group"] = self._groups.width(node.source, {}) // inputs
                y = self._add("Conv", x, *self._weight_and_bias(node), **window)
                return self._add("Add", self.quantised(node.branch, y), other) if other else y
            case "max_pool" | "average_pool":
                return self._add(_OPERATORS[node.op], x, **window)
            case "concat":
                return self._add("Concat", x, other, axis=1)
            case "copy":
                return x
        return self._add(_OPERATORS[node.op], *filter(None, (x, other)))

    def _activated(self, activation: Activation | None, x: str) -> str:
        match activation:
            case None:
                return x
            case "relu6":
                return self._add("Clip", x, np.float32(0), np.float32(6))
            case "silu":
                return self._add("Mul", x, self._add("Sigmoid", x))
            case "hard_sigmoid":
                return self._add("HardSigmoid", x, alpha=1 / 6)
        return self._add(_OPERATORS[activation], x)

    def _gated_in_bytes(self, node: Node, x: str) -> str:
        """With the gate rounded too, a runtime needs no floats."""
        step, zero = np.float32(self._activations[node.gate].scale), np.uint8(0)
        if node.activation == "silu":
            gate = self._add("QuantizeLinear", self._add("Sigmoid", x), step, zero)
        else:
            three = self._add("DequantizeLinear", np.uint8([1]), np.float32(3), zero)
            gate = self._add("QuantizeLinear", self._add("Add", x, three), 6 * step, zero)
        return self._add("Mul", x, self._add("DequantizeLinear", gate, step, zero))

    def _spread(self, name: str) -> Any:
        """Each channel's scale, as a share of the largest."""
        params = self._activations.get(name)
        return params.scale / np.max(params.scale) if params else 1

    def _scaled(self, x: str, factors: Any) -> str:
        return self._add("Mul", x, factors[:, None, None]) if np.ndim(factors) else x

    def _weight_and_bias(self, node: Node) -> tuple[Any, Any]:
        if self._quantisation is None:
            weight, bias = map(np.asarray, self._arrays[node.name])
            return weight.transpose(3, 2, 0, 1), bias
        integers, bias, unit = self._integers[node.name]
        params, spread = self._quantisation.weights[node.name], self._spread(node.branch)
        stored: Any = integers.transpose(3, 2, 0, 1)
        if params.bits <= 4:
            # A runtime folds the cast when it loads the file, and then finds an int8 convolution.
            stored = self._add("Cast", stored.astype(ml_dtypes.int4), to=TensorProto.INT8)
        scale = np.asarray(params.scale * self._spread(node.source) / spread)
        if not self._activations.keys() >= {node.source, node.branch}:
            # It runs in float. A runtime folds these two as it loads, but not a DequantizeLinear.
            widened = self._add("Cast", stored, to=TensorProto.FLOAT)
            weight = self._add("Mul", widened, scale[:, None, None, None])
            return weight, np.float32(bias * unit / spread)
        zeros: np.ndarray = np.zeros(len(bias), np.int8)
        if params.high > LARGEST_WEIGHT:
            # From an earlier release. The kernels for unsigned weights are slower, but exact.
            stored, zeros = ((x.astype(np.int16) + 128).astype(np.uint8) for x in (stored, zeros))
        return (
            self._add("DequantizeLinear", stored, scale, zeros, axis=0),
            self._add("DequantizeLinear", bias, unit / spread, axis=0),
        )

    def _add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a name, or an array to store."""
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name
