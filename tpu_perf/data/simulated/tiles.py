"""Simulated fusion kernels, their candidate tiles, and the cost of each (docs/tpu_perf/data.md)."""

import numpy as np
from jaxtyping import Float, Int

from tpu_perf.data import schema
from tpu_perf.data.simulated.layouts import BYTES_PER_SECOND
from tpu_perf.data.simulated.programs import Program

STEP_SECONDS = 3e-7
VECTOR_OPS_PER_SECOND = 1e12
SCRATCH_BYTES = 4 << 20
SPILL_PENALTY = 2.5
REGISTER_ELEMENTS = schema.LANES * schema.SUBLANES


def kernel(program: Program) -> None:
    outer = [program.pick(3, 7, 16, 28, 50) for _ in range(program.pick(0, 1, 2))]
    shape = (*outer, program.pick(32, 100, 512, 2000), program.pick(64, 256, 1000, 4096))
    x = program.add("parameter", shape)
    for _ in range(program.rng.integers(1, 5)):
        x = program.add("add", shape, program.elementwise(x), program.add("parameter", shape))


def tile_candidates(program: Program, count: int) -> Int[np.ndarray, "configs rank"]:
    """Bounds in the units of TPUGraphs: the last two axes count whole registers."""
    extents = _extents(program)
    return np.rint(extents ** program.rng.random((count, len(extents)))).astype(np.int64)


def tile_seconds(
    program: Program, bounds: Int[np.ndarray, "configs rank"]
) -> Float[np.ndarray, " configs"]:
    full_size = [op.opcode for op in program.ops if op.shape == program.ops[-1].shape]
    streams = full_size.count("parameter") + 1
    elements = bounds.prod(axis=1) * REGISTER_ELEMENTS
    size = elements * streams * (4 if program.element_type == schema.FLOAT32 else 2)
    transfer = size / BYTES_PER_SECOND * (1 + 0.5 / bounds[:, -1])
    compute = elements * len(full_size) / VECTOR_OPS_PER_SECOND
    steps = np.ceil(_extents(program) / bounds).prod(axis=1)
    pipelined = steps * (STEP_SECONDS + np.maximum(transfer, compute)) + transfer
    return pipelined * np.where(2 * size > SCRATCH_BYTES, SPILL_PENALTY, 1)


def _extents(program: Program) -> np.ndarray:
    extents = np.array(program.ops[-1].shape, float)
    extents[-2:] /= schema.SUBLANES, schema.LANES
    return np.ceil(extents)
