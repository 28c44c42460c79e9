"""Compiles, checks and times candidates on a machine whose speed drifts."""

import os
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from tpu_perf.tuning.spaces import Space

HOPELESS = 3
"""After two rounds, a candidate this many times slower than the best is not timed again."""
TURN_SECONDS, MOST_CALLS = 0.004, 50

type Call = Callable[[], Any]


class Rejected(Exception):
    """A candidate failed to compile or to run, or gave other outputs than the default."""


class Bench:
    def __init__(self, space: Space, tolerance: float | None = None) -> None:
        self._space, self._tolerance = space, tolerance
        self._arguments = jax.device_put(tuple(space.arguments))
        self.default = self._compiled(space.default)
        self._expected = jax.device_get(self.default())

    def call(self, choice: np.ndarray) -> Call:
        if not choice.any():
            return self.default
        try:
            call = self._compiled(self._space.compiled(choice))
            agree = jax.tree.all(jax.tree.map(self._agree, jax.device_get(call()), self._expected))
        except Exception as error:  # The user's function and the compiler may raise anything.
            raise Rejected(f"{type(error).__name__}: {error}".partition("\n")[0][:200]) from None
        if not agree:
            raise Rejected("its outputs differ from the default's")
        return call

    def _compiled(self, jitted: Any) -> Call:
        executable = jitted.lower(*self._arguments).compile()
        return lambda: jax.block_until_ready(executable(*self._arguments))

    def _agree(self, found: np.ndarray, expected: np.ndarray) -> bool:
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return False
        if not jnp.issubdtype(expected.dtype, jnp.inexact):
            return np.array_equal(found, expected)
        tolerance = self._tolerance
        if tolerance is None:
            # Accelerators multiply float32 at less than its precision, and sums in another order
            # differ by far more than one rounding.
            coarse = expected.dtype == np.float32 and jax.default_backend() != "cpu"
            tolerance = float(jnp.finfo(jnp.bfloat16 if coarse else expected.dtype).eps) ** 0.5 / 2
        found, expected = (x.astype(np.promote_types(x.dtype, "f")) for x in (found, expected))
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        typical = np.median(sizes) if sizes.size else 0
        return np.allclose(found, expected, tolerance, tolerance * typical, equal_nan=True)


def device_name() -> str:
    """JAX calls every processor "cpu"."""
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    return f"cpu ({platform.machine()}, {os.cpu_count()} cores)"


def time_in_turns(calls: Sequence[Call], rounds: int) -> Float[np.ndarray, "rounds calls"]:
    """Seconds, and infinity where a call sat a round out. Take minima over rounds."""
    seconds, rng = np.full((rounds, len(calls)), np.inf), np.random.default_rng(0)
    for number, row in enumerate(seconds):
        best = seconds.min(0)
        for index in rng.permutation(len(calls)).tolist():
            if number < 2 or best[index] < HOPELESS * best.min():
                row[index] = _turn(calls[index])
    return seconds


def _turn(call: Call) -> float:
    """The first call may find the caches full of another candidate's data."""
    stamps = [time.perf_counter()]
    while len(stamps) < 3 or (stamps[-1] - stamps[0] < TURN_SECONDS and len(stamps) < MOST_CALLS):
        call()
        stamps.append(time.perf_counter())
    return float(np.diff(stamps).min())
