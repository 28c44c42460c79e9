"""A model as an ONNX file, in float32 or as QuantizeLinear and DequantizeLinear pairs."""

import json
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from runkit.settings import as_plain
from skipnet.vision.inference.classifier import FORMAT, FORMAT_KEY
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import IMAGE, Node
from skipnet.vision.model.quantiser import LARGEST_WEIGHT
from skipnet.vision.model.resnet import POOL_WINDOW
from skipnet.vision.quantisation.integer import integer_convs

OPSET, IR_VERSION = 21, 10
"""The first with 4-bit tensors."""
LOGITS = "logits"


def to_onnx(model: Model) -> bytes:
    """Returns the contents of an ONNX file of `model`, with its preprocessing and class names."""
    writer, size, classes = _Writer(model), model.card.preprocessing.size, len(model.card.classes)
    maps = model.network.graph.walk(writer.quantised(IMAGE, IMAGE), writer.step)
    writer.nodes.append(helper.make_node("Flatten", [maps], [LOGITS]))
    image = helper.make_tensor_value_info(IMAGE, TensorProto.FLOAT, ["batch", 3, size, size])
    logits = helper.make_tensor_value_info(LOGITS, TensorProto.FLOAT, ["batch", classes])
    graph = helper.make_graph(writer.nodes, "resnet", [image], [logits], writer.constants)
    versions = {"ir_version": IR_VERSION, "opset_imports": [helper.make_opsetid("", OPSET)]}
    file = helper.make_model(graph, producer_name="skipnet", **versions)
    metadata = as_plain(model.card) | {FORMAT_KEY: FORMAT}
    helper.set_model_props(file, {key: json.dumps(value) for key, value in metadata.items()})
    return file.SerializeToString()


class _Writer:
    """Each method adds to the graph, and returns the name of its result."""

    def __init__(self, model: Model) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._arrays, self._quantisation = model.network.arrays, model.quantisation
        if model.quantisation:
            self._integers = integer_convs(model.network, model.quantisation)

    def step(self, node: Node, x: str, residual: str | None) -> str:
        if node.op == "mean_pool":
            return self.quantised(node.name, self._add("GlobalAveragePool", x))
        side = POOL_WINDOW if node.op == "max_pool" else len(self._arrays[node.name][0])
        window = {"kernel_shape": [side] * 2, "strides": [node.stride] * 2, "pads": [side // 2] * 4}
        if node.op == "max_pool":
            return self.quantised(node.name, self._add("MaxPool", x, **window))
        y = self._add("Conv", x, *self._weight_and_bias(node.name), **window)
        if residual:
            y = self._add("Add", self.quantised(node.branch, y), residual)
        if node.relu and not self._quantisation:  # With a zero point of 0, quantising is the ReLU.
            y = self._add("Relu", y)
        return self.quantised(node.name, y)

    def quantised(self, name: str, x: str) -> str:
        if self._quantisation is None:
            return x
        params = self._quantisation.activations[name]
        scale_and_zero = np.float32(params.scale), np.uint8(params.zero)
        integers = self._add("QuantizeLinear", x, *scale_and_zero)
        if params.bits < 8:
            integers = self._add("Clip", integers, np.uint8(params.low), np.uint8(params.high))
        return self._add("DequantizeLinear", integers, *scale_and_zero)

    def _weight_and_bias(self, name: str) -> tuple[Any, Any]:
        if self._quantisation is None:
            weight, bias = map(np.asarray, self._arrays[name])
            return weight.transpose(3, 2, 0, 1), bias
        (integers, bias, unit), params = self._integers[name], self._quantisation.weights[name]
        stored: Any = integers.transpose(3, 2, 0, 1)
        if params.bits <= 4:
            # A runtime folds the cast when it loads the file, and then finds an int8 convolution.
            stored = self._add("Cast", stored.astype(ml_dtypes.int4), to=TensorProto.INT8)
        zeros: np.ndarray = np.zeros(len(bias), np.int8)
        if params.high > LARGEST_WEIGHT:
            # From an earlier release. The kernels for unsigned weights are slower, but exact.
            stored, zeros = ((x.astype(np.int16) + 128).astype(np.uint8) for x in (stored, zeros))
        return (
            self._add("DequantizeLinear", stored, np.asarray(params.scale), zeros, axis=0),
            self._add("DequantizeLinear", bias, unit, axis=0),
        )

    def _add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """An input is a name, or an array to store."""
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name
