"""Compiles, checks and times candidates on a machine whose speed drifts."""

import os
import platform
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from runkit.errors import UserError
from runkit.stopwatch import Stopwatch
from tpu_perf.tuning.measuring.correctness.outputs import OutputCheck, Rejected
from tpu_perf.tuning.measuring.spaces import Space

EARLY_STOP_RATIO = 3
"""After two rounds, a candidate this many times slower than the best is not timed again."""
TURN_SECONDS, MAX_CALLS = 0.004, 50


class Executable:
    """A jitted function, compiled for the example arguments."""

    def __init__(self, jitted: Any, arguments: tuple[Any, ...]) -> None:
        traced = jitted.trace(*arguments)
        self.program, self._executable = traced.jaxpr, traced.lower().compile()
        self._arguments, self._info = arguments, traced.args_info[0]

    def run(self) -> tuple[Any, float]:
        """The outputs, and the seconds that they took. Only copies are donated, made untimed."""
        arguments = jax.tree.map(
            lambda x, info: x.copy().block_until_ready() if info.donated else x,
            self._arguments,
            self._info,
        )
        with Stopwatch() as watch:
            outputs = jax.block_until_ready(self._executable(*arguments))
        return outputs, watch.seconds


class Harness:
    """Compiles candidates, and hands one over for timing only if its outputs are right."""

    def __init__(self, space: Space, tolerance: float | None = None) -> None:
        self._space, self._arguments = space, jax.device_put(tuple(space.arguments))
        self.default = Executable(space.default, self._arguments)
        outputs, _ = self.default.run()
        self._check = OutputCheck(self.default.program, self._arguments, outputs, tolerance)
        if space.kind == "tile" and not any(map(np.any, self._check.expected)):
            raise UserError(
                "every output is zero, so a size that skips work would pass the check; give "
                "realistic arguments"
            )

    def call(self, choice: np.ndarray) -> Executable:
        """The compiled candidate. Raises `Rejected` if it fails or gives other outputs."""
        if not choice.any():
            return self.default
        try:
            call = Executable(self._space.compiled(choice), self._arguments)
            outputs, _ = call.run()
        except Exception as error:  # The user's function and the compiler may raise anything.
            raise Rejected(f"{type(error).__name__}: {error}".partition("\n")[0][:200]) from None
        self._check.verify(outputs, call.program if self._space.kind == "tile" else None)
        return call

    def verify_winner(self, call: Executable) -> None:
        """The closer check of a candidate that is about to be the answer. Raises `Rejected`."""
        if self._space.kind == "tile":
            self._check.verify_winner(call.run()[0], call.program)


def device_name() -> str:
    """The kind of the default device. JAX calls every processor "cpu", so that gets detail."""
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    return f"cpu ({platform.machine()}, {os.cpu_count()} cores)"


def time_interleaved(calls: Sequence[Executable], rounds: int) -> Float[np.ndarray, "rounds calls"]:
    """Seconds, and infinity where a call sat a round out. Take minima over rounds."""
    seconds, rng = np.full((rounds, len(calls)), np.inf), np.random.default_rng(0)
    for number, row in enumerate(seconds):
        best = seconds.min(0)
        for index in rng.permutation(len(calls)).tolist():
            if number < 2 or best[index] < EARLY_STOP_RATIO * best.min():
                row[index] = _turn(calls[index])
    return seconds


def _turn(call: Executable) -> float:
    """The first call may find the caches full of another candidate's data."""
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds) < TURN_SECONDS and len(seconds) < MAX_CALLS):
        seconds.append(call.run()[1])
    return min(seconds)
