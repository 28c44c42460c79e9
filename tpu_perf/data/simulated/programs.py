"""Random programs in the manner of MLPs, transformers, residual networks and U-Nets."""

import math
from dataclasses import dataclass, field

import numpy as np

from tpu_perf.data import schema


@dataclass(frozen=True)
class Op:
    opcode: str
    shape: tuple[int, ...]
    operands: tuple[int, ...] = ()
    permutation: tuple[int, ...] = ()


@dataclass
class Program:
    """Ops in execution order. Each method appends some and returns the number of the last."""

    rng: np.random.Generator
    element_type: int
    ops: list[Op] = field(default_factory=list)

    def add(self, opcode: str, shape: tuple[int, ...], *operands: int) -> int:
        self.ops.append(Op(opcode, shape, operands))
        return len(self.ops) - 1

    def shape(self, node: int) -> tuple[int, ...]:
        return self.ops[node].shape

    def pick(self, *values: int) -> int:
        return int(self.rng.choice(values))

    def elementwise(self, x: int, most: int = 4) -> int:
        for _ in range(self.rng.integers(0, most + 1)):
            opcode = str(self.rng.choice(["tanh", "exponential", "convert", "add", "multiply"]))
            operands = [x]
            if opcode in ("add", "multiply"):
                bias = self.add("parameter", self.shape(x)[-1:])
                operands.append(self.add("broadcast", self.shape(x), bias))
            x = self.add(opcode, self.shape(x), *operands)
        return x

    def normalise(self, x: int) -> int:
        mean = self.add("reduce", self.shape(x)[:-1], x)
        return self.add("subtract", self.shape(x), x, self.add("broadcast", self.shape(x), mean))

    def transpose(self, x: int, *permutation: int) -> int:
        shape = tuple(self.shape(x)[axis] for axis in permutation)
        self.ops.append(Op("transpose", shape, (x,), permutation))
        return len(self.ops) - 1

    def dot(self, x: int, y: int) -> int:
        return self.add("dot", (*self.shape(x)[:-1], self.shape(y)[-1]), x, y)

    def dense(self, x: int, width: int) -> int:
        return self.dot(x, self.add("parameter", (self.shape(x)[-1], width)))

    def convolve(self, x: int, width: int) -> int:
        window = self.pick(1, 3, 3, 5)
        kernel = self.add("parameter", (window, window, self.shape(x)[-1], width))
        return self.add("convolution", (*self.shape(x)[:-1], width), x, kernel)

    def resize(self, x: int, opcode: str, side: int) -> int:
        batch, _, _, width = self.shape(x)
        return self.add(opcode, (batch, side, side, width), x)


def mlp(program: Program) -> None:
    """With weight gradients, so that activations have consumers far away."""
    x = program.add("parameter", (program.pick(24, 64, 200, 512, 1024), program.pick(13, 80, 784)))
    inputs = []
    for _ in range(program.rng.integers(4, 10)):
        inputs.append(x)
        x = program.elementwise(program.dense(x, program.pick(40, 100, 256, 520, 1024, 3000)), 6)
    for activation in reversed(inputs[program.pick(0, 2) :]):
        program.dot(program.transpose(activation, 1, 0), x)
        x = program.elementwise(program.dense(x, program.shape(activation)[-1]))


def transformer(program: Program) -> None:
    batch, length = program.pick(2, 4, 8, 16), program.pick(40, 128, 197, 384)
    heads, depth = program.pick(2, 4, 12), program.pick(32, 64, 80, 128)
    width = heads * depth
    stream = program.dense(program.add("parameter", (batch * length, program.pick(30, 256))), width)

    def split_heads(x: int, *permutation: int) -> int:
        projected = program.elementwise(program.dense(x, width), 1)
        split = program.add("reshape", (batch, length, heads, depth), projected)
        return program.transpose(split, *permutation)

    for _ in range(program.rng.integers(1, 4)):
        x = program.normalise(stream)
        logits = program.dot(split_heads(x, 0, 2, 1, 3), split_heads(x, 0, 2, 3, 1))
        weights = program.normalise(program.elementwise(logits, 2))
        mixed = program.transpose(program.dot(weights, split_heads(x, 0, 2, 1, 3)), 0, 2, 1, 3)
        x = program.dense(program.add("reshape", (batch * length, width), mixed), width)
        stream = program.add("add", program.shape(x), stream, program.elementwise(x, 2))
        x = program.elementwise(
            program.dense(program.normalise(stream), program.pick(2, 4) * width)
        )
        stream = program.add("add", program.shape(stream), stream, program.dense(x, width))


def resnet(program: Program) -> None:
    batch, side = program.pick(8, 32, 96, 128, 256), program.pick(28, 32, 56)
    x, width = program.add("parameter", (batch, side, side, 3)), program.pick(16, 24, 64)
    for _ in range(program.rng.integers(2, 5)):
        x = program.elementwise(program.convolve(x, width), 2)
        for _ in range(program.pick(1, 2)):
            inner = program.elementwise(program.convolve(x, width // program.pick(1, 2, 4)))
            x = program.add("add", program.shape(x), x, program.convolve(inner, width))
        side, width = side // 2, width * 2
        x = program.resize(x, "reduce-window", side)
    flat = program.add("reshape", (batch, math.prod(program.shape(x)[1:])), x)
    program.dense(flat, program.pick(10, 100, 1000))


def unet(program: Program) -> None:
    batch, side = program.pick(2, 8, 48, 128), program.pick(32, 48, 96)
    x, width = program.add("parameter", (batch, side, side, 4)), program.pick(12, 32, 80)
    skips = []
    for level in range(program.rng.integers(2, 5)):
        for _ in range(program.pick(1, 2)):
            x = program.elementwise(program.convolve(x, width << level))
        skips.append(x)
        x = program.resize(x, "reduce-window", side >> (level + 1))
    for skip in reversed(skips):
        *outer, width = program.shape(skip)
        x = program.resize(program.elementwise(program.convolve(x, width)), "pad", outer[1])
        joined = program.add("concatenate", (*outer, 2 * width), skip, x)
        x = program.elementwise(program.convolve(joined, width))


def graph_arrays(program: Program) -> dict[str, np.ndarray]:
    """The program as TPUGraphs stores it, with the same loss of operand order."""
    features = np.zeros((len(program.ops), schema.NODE_FEATURES), np.float32)
    features[:, program.element_type] = 1
    features[-1, schema.IS_ROOT] = 1
    for row, op in zip(features, program.ops, strict=True):
        rank = len(op.shape)
        row[schema.DIMENSIONS][:rank] = op.shape
        row[[schema.DIMENSION_SUM, schema.ELEMENTS]] = sum(op.shape), math.prod(op.shape)
        row[schema.AXES_ATTRIBUTE][: len(op.permutation)] = op.permutation
        row[schema.LAYOUT][:rank] = range(rank - 1, -1, -1)
        if op.opcode == "convolution":
            row[schema.WINDOW_SIZE][:2] = program.shape(op.operands[1])[:2]
            row[list(schema.CONV_BATCH_AXIS)] = 0, 0, 2
            row[list(schema.CONV_FEATURE_AXIS)] = 3
    edges = {(node, operand) for node, op in enumerate(program.ops) for operand in op.operands}
    return {
        "node_feat": features,
        "node_opcode": np.array([schema.OPCODE[op.opcode] for op in program.ops], np.uint8),
        "edge_index": np.array(sorted(edges), np.int64),
    }
