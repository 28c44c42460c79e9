"""Candidate layouts for a simulated program, and their cost on a TPU-like machine.

The cost model is stated in docs/data.md. A layout here is a tensor's two most minor axes.
"""

import itertools
import math

import numpy as np
from jaxtyping import Float, Int

from tpu_perf.data import schema
from tpu_perf.data.simulated.programs import Op, Program

BYTES_PER_SECOND = 600e9
FLOPS_PER_SECOND = 60e12
FUSED_SHARE = 0.25
"""The share of an elementwise op's memory traffic that fusion leaves."""
CONTRACTION_PENALTY = 1.3
"""For each operand whose contracted axis is not where the matrix unit reads it."""

type Layouts = Int[np.ndarray, "configs 2"]


def layout_options(program: Program) -> dict[int, Int[np.ndarray, "options 3 6"]]:
    """For each configurable node, the options that TPUGraphs offers an op of its kind."""
    options = {}
    for node, op in enumerate(program.ops):
        last = [len(program.shape(tensor)) - 1 for tensor in (node, *op.operands)]
        ports: list[tuple[tuple[int, ...], ...]]
        if op.opcode == "dot":
            orders = [[(axis, axis - 1), (axis - 1, axis)] for axis in last]
            ports = [*itertools.product(*orders), (orders[0][0],)]
        elif op.opcode == "convolution":
            ports = list(itertools.product([(3, 0), (0, 3)], [(3, 0), (0, 3)], [(3, 2), (2, 3)]))
        elif op.opcode == "reshape":
            row_major = tuple(tuple(range(axis, -1, -1)) for axis in last)
            ports = [row_major, tuple((0, *order[:-1]) for order in row_major), ()]
        else:
            continue
        options[node] = np.full((len(ports), schema.PORTS, schema.MAX_RANK), -1, np.int8)
        for option, layouts in zip(options[node], ports, strict=True):
            for port, layout in zip(option, layouts, strict=False):
                port[: len(layout)] = layout
    return options


def layout_seconds(
    program: Program, chosen: dict[int, Int[np.ndarray, "configs 3 6"]]
) -> Float[np.ndarray, " configs"]:
    """The noiseless runtime of each config."""
    count = len(next(iter(chosen.values())))
    machine = _Machine(program, count)
    for node, op in enumerate(program.ops):
        if node in chosen:
            machine.run_configurable(node, op, chosen[node])
        else:
            machine.run_fixed(node, op)
    return machine.seconds


class _Machine:
    """Runs a program under many configs at once, tracking the layout of every tensor."""

    def __init__(self, program: Program, count: int) -> None:
        self.seconds = np.zeros(count)
        self._program = program
        self._element_bytes = 4 if program.element_type == schema.FLOAT32 else 2
        self._held: dict[int, list[Layouts]] = {}
        """A tensor's own layout, then those of the copies made of it."""

    def run_configurable(self, node: int, op: Op, config: np.ndarray) -> None:
        tensors = (node, *op.operands)
        layouts = [
            np.where(config[:, port, :1] < 0, self._row_major(tensor), config[:, port, :2])
            for port, tensor in enumerate(tensors)
        ]
        self._held[node] = [layouts[0]]
        for operand, layout in zip(op.operands, layouts[1:], strict=True):
            self._provide(operand, layout)
        traffic = sum(map(self._transfer_seconds, tensors, layouts))
        if op.opcode == "reshape":
            self.seconds += traffic * (layouts[0][:, 0] == 0)  # Row-major reshapes move nothing.
            return
        left, right = (self._program.shape(operand) for operand in op.operands)
        flops = 2 * math.prod(op.shape) * (left[-1] if op.opcode == "dot" else math.prod(right[:3]))
        misplaced = sum(
            layout[:, 0] != len(shape) - 1
            for layout, shape in zip(layouts[1:], (left, right), strict=True)
        )
        compute = flops / FLOPS_PER_SECOND * self._padding(node, layouts[0])
        self.seconds += np.maximum(compute * CONTRACTION_PENALTY**misplaced, traffic)

    def run_fixed(self, node: int, op: Op) -> None:
        """An op takes the layout of its newest operand of equal rank, and copies the others."""
        alike = [x for x in op.operands if len(self._program.shape(x)) == len(op.shape)]
        alike = [x for x in alike if self._program.ops[x].opcode != "broadcast"]
        layout = self._held[max(alike)][0] if alike else self._row_major(node)
        if op.permutation:
            self._held[node] = [np.argsort(op.permutation)[layout]]
            return
        self._held[node] = [layout]
        for operand in alike:
            self._provide(operand, layout)
        if alike:
            self.seconds += FUSED_SHARE * self._transfer_seconds(node, layout)

    def _provide(self, tensor: int, wanted: Layouts) -> None:
        """Copy a tensor into a layout, unless an earlier consumer has done so."""
        held = self._held[tensor]
        missing = np.all([(layout != wanted).any(axis=1) for layout in held], axis=0)
        copy = self._transfer_seconds(tensor, held[0]) + self._transfer_seconds(tensor, wanted)
        self.seconds += missing * copy
        held.append(wanted)

    def _row_major(self, tensor: int) -> Layouts:
        rank = len(self._program.shape(tensor))
        return np.broadcast_to([rank - 1, rank - 2], (len(self.seconds), 2))

    def _padding(self, tensor: int, layout: Layouts) -> np.ndarray:
        sizes = np.array(self._program.shape(tensor))[layout]
        multiples = np.array([schema.LANES, schema.SUBLANES])
        return (np.ceil(sizes / multiples) * multiples / sizes).prod(axis=1)

    def _transfer_seconds(self, tensor: int, layout: Layouts) -> np.ndarray:
        size = math.prod(self._program.shape(tensor)) * self._element_bytes
        return size * self._padding(tensor, layout) / BYTES_PER_SECOND
