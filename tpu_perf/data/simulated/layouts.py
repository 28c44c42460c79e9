"""Candidate layouts for a simulated program, and costs in the manner of the real files.

The cost model is stated in docs/tpu_perf/data.md. A layout here is a tensor's two most minor axes.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tpu_perf.data import schema
from tpu_perf.data.simulated.programs import Op, Program
from tpu_perf.distinct import distinct

BYTES_PER_SECOND = 600e9
FLOPS_PER_SECOND = 60e12
FUSED_SHARE = 0.25
"""The share of an elementwise op's memory traffic that fusion leaves."""
BINDS = {"convolution": (0.8, 0.25, 0.25), "dot": (0.6, 0.25, 0.25), "reshape": (0.3, 0.3, 0)}
"""The chance that each slot matters in a group. Nothing in the graph says which do."""
REORDERING = 0.1
"""The usual cost of an order that is not the default, as a share of the op's time."""
SMALL_EFFECT = 1e-3
"""The scale of the gains and losses that half of a group's options have, as a share of runtime."""


class Group(NamedTuple):
    """Ops that always take the same option."""

    nodes: list[int]
    options: Int[np.ndarray, "options 3 6"]
    seconds: Float[np.ndarray, " options"]


def tied_groups(program: Program) -> list[Group]:
    """Ops of one kind, with tensors of like rank and width, form a group."""
    options, members = layout_options(program), {}  # type: ignore[var-annotated]
    for node in options:
        op = program.ops[node]
        shapes = [program.shape(tensor) for tensor in (node, *op.operands)]
        key = op.opcode, *((len(shape), shape[-1].bit_length() // 2) for shape in shapes)
        members.setdefault(key, []).append(node)
    base = base_seconds(program)
    return [
        Group(nodes, options[nodes[0]], _option_seconds(program, nodes, options[nodes[0]], base))
        for nodes in members.values()
    ]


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


def base_seconds(program: Program) -> float:
    """The runtime with no padding and no reordering."""
    return sum(_roofline(program, op) for op in program.ops if op.operands)


def _option_seconds(
    program: Program, nodes: list[int], options: np.ndarray, base: float
) -> Float[np.ndarray, " options"]:
    rng, seconds = program.rng, np.zeros(len(options))
    for port, chance in enumerate(BINDS[program.ops[nodes[0]].opcode]):
        if rng.random() >= chance:
            continue
        minor, lost = options[:, port, :2], np.zeros(len(options))
        for node in nodes:
            op = program.ops[node]
            padding = _padding(program.shape((node, *op.operands)[port]), minor)
            lost += _roofline(program, op) * (padding / padding.min() - 1)
            is_default = (minor == minor[padding.argmin()]).all(axis=1) | (minor[:, 0] < 0)
            lost += _roofline(program, op) * REORDERING * ~is_default
        layouts = distinct(minor).ids
        seconds += lost * rng.lognormal(-1, 1, layouts.max() + 1)[layouts]
    small = rng.standard_t(2, len(options)).clip(-10, 100) * (rng.random(len(options)) < 0.5)
    return seconds + SMALL_EFFECT * base * small


def _roofline(program: Program, op: Op) -> float:
    element_bytes = 4 if program.element_type == schema.FLOAT32 else 2
    moving = math.prod(op.shape) * element_bytes / BYTES_PER_SECOND
    if op.opcode not in ("dot", "convolution"):
        return FUSED_SHARE * moving
    left, right = map(program.shape, op.operands)
    flops = 2 * math.prod(op.shape) * (left[-1] if op.opcode == "dot" else math.prod(right[:3]))
    return max(flops / FLOPS_PER_SECOND, moving)


def _padding(shape: tuple[int, ...], minor: Int[np.ndarray, "options 2"]) -> np.ndarray:
    """A slot that is left to the compiler gets the best of the others."""
    sizes, multiples = np.array(shape)[minor], np.array([schema.LANES, schema.SUBLANES])
    padding = (np.ceil(sizes / multiples) * multiples / sizes).prod(axis=1)
    given = minor[:, 0] >= 0
    return np.where(given, padding, padding[given].min())
