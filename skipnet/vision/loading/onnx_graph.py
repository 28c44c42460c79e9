"""ONNX operators, one at a time, as nodes of our wiring."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx
from onnx import helper, numpy_helper

from runkit.errors import UserError
from skipnet.vision.loading.fusion import fused, renamed
from skipnet.vision.loading.weights import Arrays, folded_norm
from skipnet.vision.model.graph import FEATURES, HEAD, IMAGE, STEM, Activation, Graph, Node, Op
from skipnet.vision.model.network import ConvNet

_ACTIVATIONS: dict[str, Activation] = {
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "HardSwish": "hard_swish",
}
_OF_TWO: dict[str, Op] = {"Add": "add", "Mul": "gate"}


class OnnxReader:
    """Reads a graph whose tensors all have known shapes."""

    def __init__(self, graph: onnx.GraphProto, image: str, channels_last: bool, path: Path) -> None:
        self._graph, self._path = graph, path
        self._constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self._shapes = {
            value.name: tuple(size.dim_value for size in value.type.tensor_type.shape.dim[1:])
            for value in [*graph.input, *graph.value_info, *graph.output]
        }
        self._nodes: list[Node] = []
        self._arrays: dict[str, Arrays] = {}
        self._names = {} if channels_last else {image: IMAGE}
        """For each tensor, the node that gives it."""
        self._image, self._maps = image, {IMAGE: (3, self._shapes[image][1])}
        """Each node's channels and side."""
        self.final_softmax: str | None = None

    def network(self) -> ConvNet:
        for operator in self._graph.node:
            self._operator, kind = operator, operator.op_type
            read: Callable[[], str] | None = getattr(self, f"_read_{kind}", None)
            if read is None:
                quantised = "quantize" in kind.lower() or kind.startswith("QLinear")
                self._refuse("is quantised; give the float model" if quantised else None)
            self._names[operator.output[0]] = read()
        graph = fused(Graph(self._nodes))
        head = graph[-1] if graph else Node("", "", "copy")
        if not head.dense or head.activation or head.other or self._maps[head.name][1] > 1:
            graph = Graph((*graph, self._identity_head(head)))
        pools = [node.name for node in graph if node.op == "mean_pool"]
        names = {graph.convolutions()[0].name: STEM, graph[-1].name: HEAD}
        names |= dict.fromkeys(pools[-1:], FEATURES)
        return ConvNet(renamed(graph, names), {names.get(n, n): x for n, x in self._arrays.items()})

    def _identity_head(self, last: Node) -> Node:
        """SqueezeNet ends in a pool, and some networks in a sigmoid."""
        if not last.name or self._maps[last.name][1] > 1:
            raise UserError(
                f"{self._path}: gives maps, not a score for each class; give a classifier"
            )
        classes = self._maps[last.name][0]
        self._arrays[HEAD] = np.eye(classes, dtype="f")[None, None], np.zeros(classes, "f")
        return Node(HEAD, last.name)

    def _read_Conv(self) -> str:
        weight = self._constant(1).transpose(2, 3, 1, 0)
        wiring = self._window(weight.shape[:2])
        return self._conv(weight, self._constant(2, 0), self._attribute("group", 1) > 1, **wiring)

    def _read_Gemm(self) -> str:
        self._require(self._attribute("transA", 0) == 0, "transposes its input")
        matrix = self._constant(1).T if self._attribute("transB", 0) else self._constant(1)
        # A linear layer over a flattened map is a convolution that is as wide as the map.
        channels, side = self._maps[self._input()]
        self._require(len(matrix) == channels * side**2, "is not a linear layer over whole maps")
        weight = matrix.reshape(channels, side, side, -1).transpose(1, 2, 0, 3)
        bias = self._attribute("beta", 1) * np.ravel(self._constant(2, 0))
        wiring = {"window": side, "padding": (0, 0)} if side > 1 else {}
        return self._conv(self._attribute("alpha", 1) * weight, bias, **wiring)

    _read_MatMul = _read_Gemm

    def _read_BatchNormalization(self) -> str:
        gain, shift, mean, variance = map(self._constant, range(1, 5))
        norm = folded_norm(gain, shift, mean, variance, self._attribute("epsilon", 1e-5))
        return self._scaled(self._input(), *norm)

    def _read_Add(self) -> str:
        kind, inputs = self._operator.op_type, list(self._operator.input)
        if inputs[0] in self._constants and kind in _OF_TWO:
            inputs.reverse()
        source = self._name_of(inputs[0])
        if (value := self._constants.get(inputs[1])) is None:
            self._require(kind in _OF_TWO)
            pair = sorted([source, self._name_of(inputs[1])], key=self._maps.__getitem__)
            (channels, side), (same, larger) = map(self._maps.__getitem__, pair)
            self._require(channels == same and side in (1, larger), "broadcasts over channels")
            return self._add(pair[1], _OF_TWO[kind], other=pair[0])
        rank = len(self._shapes[inputs[0]])
        per_channel = (
            value.size == 1 or value.shape[-rank:][0] == value.size > value.ndim - rank >= 0
        )
        self._require(
            per_channel and value.size in (1, self._maps[source][0]), "varies by position"
        )
        if kind in ("Add", "Sub"):
            return self._scaled(source, 1, value.ravel() * (1 if kind == "Add" else -1))
        return self._scaled(source, value.ravel() ** (1 if kind == "Mul" else -1), 0)

    _read_Sub = _read_Mul = _read_Div = _read_Add

    def _read_Concat(self) -> str:
        rank = 1 + len(self._shapes[self._operator.output[0]])
        self._require(self._attribute("axis", 1) % rank == 1, "does not join channels")
        joined, *others = map(self._name_of, self._operator.input)
        for other in others:
            # A DenseNet joins all the earlier outputs again for each layer.
            same = (n.name for n in self._nodes if (n.op, n.inputs) == ("concat", (joined, other)))
            channels = self._maps[joined][0] + self._maps[other][0]
            joined = next(same, None) or self._add(joined, "concat", channels, other=other)
        return joined

    def _read_MaxPool(self) -> str:
        wiring = self._window(self._attribute("kernel_shape", ()))
        if (wiring["window"], wiring["stride"]) == (1, 1):
            return self._input()
        if self._operator.op_type == "MaxPool":
            return self._add(self._input(), "max_pool", **wiring)
        padded = any(self._attribute("pads", ()))
        self._require(
            not (padded and self._attribute("count_include_pad", 0)), "counts its padding"
        )
        whole = not padded and wiring["window"] == self._maps[self._input()][1]
        return (
            self._read_GlobalAveragePool()
            if whole
            else self._add(self._input(), "average_pool", **wiring)
        )

    _read_AveragePool = _read_MaxPool

    def _read_GlobalAveragePool(self) -> str:
        return self._add(self._input(), "mean_pool")

    def _read_ReduceMean(self) -> str:
        axes = self._attribute("axes", None) or self._constant(1, ())
        self._require(sorted(axis % 4 for axis in axes) == [2, 3], "is not a mean over positions")
        return self._read_GlobalAveragePool()

    def _read_Relu(self) -> str:
        return self._add(self._input(), "copy", activation=_ACTIVATIONS[self._operator.op_type])

    _read_Sigmoid = _read_HardSwish = _read_Relu

    def _read_HardSigmoid(self) -> str:
        line = self._attribute("alpha", 0.2), self._attribute("beta", 0.5)
        self._require(np.allclose(line, (1 / 6, 0.5)), "has another slope than 1/6")
        return self._add(self._input(), "copy", activation="hard_sigmoid")

    def _read_Gelu(self) -> str:
        self._require(self._attribute("approximate", b"none") == b"none", "is an approximation")
        return self._add(self._input(), "copy", activation="gelu")

    def _read_Clip(self) -> str:
        low = self._attribute("min", self._constant(1, -np.inf))
        high = self._attribute("max", self._constant(2, np.inf))
        self._require(low == 0 and high == 6, "is not ReLU6")
        return self._add(self._input(), "copy", activation="relu6")

    def _read_Reshape(self) -> str:
        (channels, side), shape = self._maps[self._input()], self._shapes[self._operator.output[0]]
        self._require(shape in [(channels * side**2,), (channels, side, side)], "moves values")
        return self._input()

    _read_Flatten = _read_Squeeze = _read_Unsqueeze = _read_Identity = _read_Reshape
    _read_Dropout = _read_Reshape

    def _read_Transpose(self) -> str:
        if self._operator.input[0] == self._image and self._image not in self._names:
            self._require(
                self._attribute("perm", ()) == [0, 3, 1, 2], "does not put channels first"
            )
            return IMAGE
        self._require(self._maps[self._input()][1] == 1, "moves values")
        return self._input()

    def _read_Softmax(self) -> str:
        self._require(self._operator.output[0] == self._graph.output[0].name, "is not the last")
        self.final_softmax = self._operator.op_type
        return self._input()

    _read_LogSoftmax = _read_Softmax

    def _window(self, kernel: Any) -> dict[str, Any]:
        """The fields of a node that slides a window."""
        strides, pads = self._attribute("strides", [1, 1]), self._attribute("pads", [0] * 4)
        square = len(kernel) == 2 and all(a == b for a, b in (kernel, strides, pads[:2], pads[2:]))
        self._require(square, "is not square")
        self._require(set(self._attribute("dilations", [1])) == {1}, "is dilated")
        window, stride, (before, after) = kernel[0], strides[0], pads[::2]
        side = self._maps[self._input()][1]
        if (automatic := self._attribute("auto_pad", b"NOTSET")).startswith(b"SAME"):
            total = max(0, (math.ceil(side / stride) - 1) * stride + window - side)
            before = (total + (automatic == b"SAME_LOWER")) // 2
            after = total - before
        if self._attribute("ceil_mode", 0):
            after = min(after + stride - 1, window - 1)
        usual = window % 2 and before == after == window // 2
        return {"stride": stride, "window": window, "padding": None if usual else (before, after)}

    def _scaled(self, source: str, gain: Any, shift: Any) -> str:
        """As a depthwise convolution of one position."""
        gains = np.broadcast_to(gain, (1, 1, 1, self._maps[source][0]))
        return self._conv(gains, shift, True, source)

    def _conv(
        self, weight: np.ndarray, bias: Any, grouped: bool = False, source: str = "", **wiring: Any
    ) -> str:
        outputs = weight.shape[-1]
        name = self._add(source or self._input(), "conv", outputs, grouped=grouped, **wiring)
        bias = np.broadcast_to(bias, outputs)
        self._arrays[name] = np.array(weight, "f", order="C"), np.array(bias, "f")
        return name

    def _add(self, source: str, op: Op, channels: int | None = None, **wiring: Any) -> str:
        # ONNX's own names can hold anything, and ours become keys of a file.
        self._nodes.append(node := Node(f"{op}{len(self._nodes)}", source, op, **wiring))
        same, side = self._maps[source]
        self._maps[node.name] = channels or same, node.side_after(side)
        return node.name

    def _input(self) -> str:
        return self._name_of(self._operator.input[0])

    def _name_of(self, tensor: str) -> str:
        self._require(tensor in self._names, "reads what is not a map with its channels first")
        return self._names[tensor]

    def _constant(self, index: int, default: Any = None) -> Any:
        if not (name := "".join(self._operator.input[index : index + 1])):
            return default
        self._require(name in self._constants, "has weights that are computed")
        return self._constants[name]

    def _attribute(self, name: str, default: Any) -> Any:
        found = (helper.get_attribute_value(a) for a in self._operator.attribute if a.name == name)
        return next(found, default)

    def _require(self, holds: Any, otherwise: str | None = None) -> None:
        if not holds:
            self._refuse(otherwise and f"{otherwise}, which is not supported")

    def _refuse(self, cause: str | None) -> NoReturn:
        node = self._operator
        cause = cause or "is not supported; docs/vision/reference.md lists the operators that are"
        raise UserError(
            f"{self._path}: {node.op_type} at node {node.name or node.output[0]} {cause}"
        )
