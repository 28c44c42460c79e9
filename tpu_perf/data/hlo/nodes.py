"""An HLO module as TPUGraphs' nodes and edges."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpu_perf.data import schema
from tpu_perf.data.hlo.messages import Message

type Arrays = dict[str, np.ndarray]

_ELEMENT_TYPES = (*range(13), 16, 15, 18, 13, 14, 17)
"""XLA's numbers, in the order of the one-hot columns."""
_SPLIT_AFTER = re.compile("cluster|while|cond")


class Nodes(NamedTuple):
    instructions: list[Message]
    operands: list[list[int]]
    """Rows, in the order that the arrays lose."""
    arrays: Arrays


def nodes_of(module: Message, *, inline: bool = False) -> Nodes:
    """`inline` replaces calls by their bodies, as XLA had when the dataset's graphs were taken."""
    computations = {computation.id: computation for computation in module.computations}
    instructions: list[Message] = []
    roots: dict[int, int] = {}
    inputs: list[list[int]] = []
    splits = [0]

    def add(computation: Message, arguments: Sequence[int] | None = None) -> int:
        rows: dict[int, int] = {}
        for instruction in computation.instructions:
            operands = [rows[operand] for operand in instruction.operands]
            if arguments is not None and instruction.opcode == "parameter":
                rows[instruction.id] = arguments[instruction.parameter_number]
            elif inline and instruction.opcode == "call":
                rows[instruction.id] = add(computations[instruction.callees[0]], operands)
            else:
                operands += [root_of(callee) for callee in instruction.callees]
                rows[instruction.id] = len(instructions)
                inputs.append(operands)
                instructions.append(instruction)
        return rows[computation.root]

    def root_of(number: int) -> int:
        if number not in roots:
            roots[number] = add(computations[number])
            if _SPLIT_AFTER.search(computations[number].name):
                splits.append(len(instructions))
        return roots[number]

    for number in [module.entry] if inline else computations:
        root_of(number)
    features = np.array([_features(instruction) for instruction in instructions], np.float32)
    features[list(roots.values()), schema.IS_ROOT] = 1
    opcodes = [schema.OPCODE.get(instruction.opcode, 0) for instruction in instructions]
    edges = {(row, operand) for row, operands in enumerate(inputs) for operand in operands}
    arrays: Arrays = {
        "node_feat": features,
        "node_opcode": np.array(opcodes, np.uint8),
        "edge_index": np.array(sorted(edges), np.int64).reshape(-1, 2),
        "node_splits": np.unique([*splits, len(instructions)])[None],
    }
    return Nodes(instructions, inputs, arrays)


def padded_to(values: Sequence[int], count: int, fill: int = 0) -> list[int]:
    return [*values, *[fill] * count][:count]


def summarised(values: Sequence[int], count: int = schema.MAX_RANK) -> list[int]:
    """As TPUGraphs stores a list: its first `count` values, its sum and its product."""
    return [*padded_to(values, count), sum(values), math.prod(values)]


def _features(instruction: Message) -> list[int]:
    shape, window, axes = instruction.shape, instruction.window.axes, instruction.convolution
    row = [0, 0, *(shape.element_type == number for number in _ELEMENT_TYPES)]
    row += [*summarised(shape.dimensions), len(shape.tuple_shapes), instruction.parameter_number]
    row += padded_to(instruction.dimensions, 6)
    for part in ("size", "stride", "low", "high", "dilation", "base_dilation"):
        row += summarised([getattr(axis, part) for axis in window])
    reversals = [axis.reversal for axis in window]
    row += [*padded_to(reversals, 6), sum(reversals), len(reversals) - sum(reversals)]
    row += [axes.input_batch, axes.input_feature, *padded_to(axes.input_spatial, 4)]
    row += [axes.kernel_input, axes.kernel_output, *padded_to(axes.kernel_spatial, 4)]
    row += [axes.output_batch, axes.output_feature]
    row += [instruction.feature_groups, instruction.batch_groups]
    for part in ("start", "stride", "limit"):
        row += summarised([getattr(axis, part) for axis in instruction.slices], 2)
    row += summarised(instruction.slice_sizes, 2)
    for part in ("low", "high"):
        row += summarised([getattr(axis, part) for axis in instruction.padding.axes], 2)
    return [*row, instruction.is_stable, *padded_to(shape.layout.values, 6)]
