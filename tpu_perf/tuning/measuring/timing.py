"""Compiles, checks and times candidates on a machine whose speed drifts."""

import os
import platform
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from runkit.errors import UserError
from tpu_perf.tuning.measuring.correctness.outputs import OutputCheck, Rejected
from tpu_perf.tuning.measuring.spaces import Space

HOPELESS = 3
"""After two rounds, a candidate this many times slower than the best is not timed again."""
TURN_SECONDS, MOST_CALLS = 0.004, 50


class Call:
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
        began = time.perf_counter()
        outputs = jax.block_until_ready(self._executable(*arguments))
        return outputs, time.perf_counter() - began


class Bench:
    """Gives a candidate to be timed only if its outputs are right."""

    def __init__(self, space: Space, tolerance: float | None = None) -> None:
        self._space, self._arguments = space, jax.device_put(tuple(space.arguments))
        self.default = Call(space.default, self._arguments)
        outputs, _ = self.default.run()
        self._check = OutputCheck(self.default.program, self._arguments, outputs, tolerance)
        if space.kind == "tile" and not any(map(np.any, self._check.expected)):
            raise UserError(
                "every output is zero, so a size that skips work would pass the check; give "
                "realistic arguments"
            )

    def call(self, choice: np.ndarray) -> Call:
        """Raises `Rejected`."""
        if not choice.any():
            return self.default
        try:
            call = Call(self._space.compiled(choice), self._arguments)
            outputs, _ = call.run()
        except Exception as error:  # The user's function and the compiler may raise anything.
            raise Rejected(f"{type(error).__name__}: {error}".partition("\n")[0][:200]) from None
        self._check.verify(outputs, call.program if self._space.kind == "tile" else None)
        return call

    def verify_winner(self, call: Call) -> None:
        """The closer check of a candidate that is about to be the answer. Raises `Rejected`."""
        if self._space.kind == "tile":
            self._check.verify_winner(call.run()[0], call.program)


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
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds) < TURN_SECONDS and len(seconds) < MOST_CALLS):
        seconds.append(call.run()[1])
    return min(seconds)
