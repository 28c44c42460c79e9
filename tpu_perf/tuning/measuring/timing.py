"""Compiles, checks and times candidates on a machine whose speed drifts."""

import os
import platform
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jaxtyping import Float

from runkit import backend
from runkit.errors import UserError
from tpu_perf.tuning.measuring.correctness.outputs import OutputCheck, Rejected, Uncheckable
from tpu_perf.tuning.measuring.spaces import Space

EARLY_STOP_RATIO = 3
"""After two rounds, a candidate this many times slower than the best is not timed again."""
TURN_SECONDS, MAX_CALLS = 0.004, 50
LOOP_SECONDS, MAX_REPEATS = 0.01, 200
COMPILES_AHEAD = {"tpu"}
"""A CPU would share its cores with the compiler, and a GPU's compiler times kernels on the GPU."""


class Executable:
    """A jitted function, lowered for the example arguments. Call `compile` before the rest."""

    def __init__(
        self, jitted: Any, arguments: tuple[Any, ...], repeats: int = 1, options: Any = None
    ) -> None:
        traced = jitted.trace(*arguments)
        self.program, self._info = traced.jaxpr, traced.args_info[0]
        self._arguments, self._repeats, self._lowered = arguments, repeats, [traced.lower()]
        if repeats > 1:
            loop = jax.jit(repeated(self.program, repeats), compiler_options=options)
            self._lowered.append(loop.lower(jax.tree.leaves(arguments)))

    def compile(self) -> "Executable":
        self._once, *self._loop = (lowered.compile() for lowered in self._lowered)
        return self

    @property
    def memory(self) -> int:
        """The bytes of its arguments, outputs and temporaries."""
        used = self._once.memory_analysis()
        kept = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        return kept + used.temp_size_in_bytes

    def run(self) -> tuple[Any, float]:
        """The outputs, and the seconds that they took. Only copies are donated, made untimed."""
        arguments = jax.tree.map(
            lambda x, info: x.copy().block_until_ready() if info.donated else x,
            self._arguments,
            self._info,
        )
        return _timed(self._once, *arguments)

    def seconds(self) -> float:
        """Of one call."""
        if not self._loop:
            return self.run()[1]
        return _timed(self._loop[0], jax.tree.leaves(self._arguments))[1] / self._repeats


def repeated(program: Jaxpr, count: int) -> Any:
    """That many calls in one program, so that the host's dispatch is paid once."""

    def again(_: Any, carried: tuple[list, list]) -> tuple[list, list]:
        # Each call now seems to need the last, so XLA can neither hoist nor drop one.
        leaves, _ = jax.lax.optimization_barrier(carried)
        return leaves, jaxpr_as_fun(program)(*leaves)

    def loop(leaves: list) -> list:
        outputs = [jnp.zeros_like(aval) for aval in program.out_avals]  # type: ignore[arg-type]
        return jax.lax.fori_loop(0, count, again, (leaves, outputs))[1]

    return loop


class Harness:
    """Compiles candidates, and hands one over for timing only if its outputs are right.

    `arguments` are by default the space's own. `memory` is the most bytes that one may use.
    """

    def __init__(
        self,
        space: Space,
        tolerance: float | None = None,
        memory: float | None = None,
        arguments: Sequence[Any] | None = None,
    ) -> None:
        self._space, self._memory, self._repeats = space, memory, 1
        self._arguments = jax.device_put(tuple(space.arguments if arguments is None else arguments))
        self._ahead: dict[bytes, Future[Executable]] = {}
        self.compiles_ahead = jax.default_backend() in COMPILES_AHEAD
        first = np.zeros_like(space.sizes)
        self.default = self._lowered(first).compile()
        if excess := self._excess(self.default):
            raise UserError(f"the default {excess}; raise it, or give a default that fits")
        outputs, _ = self.default.run()
        self._check = OutputCheck(self.default.program, self._arguments, outputs, tolerance)
        if space.kind == "tile" and not any(map(np.any, self._check.expected)):
            raise Uncheckable(
                "every output is zero, so a size that skips work would pass the check; give "
                "realistic arguments"
            )
        if backend.current().times_in_a_loop:
            self._repeats = int(np.clip(LOOP_SECONDS / _turn(self.default), 1, MAX_REPEATS))
            self.default = self._lowered(first).compile()

    def prepare(self, choice: np.ndarray) -> None:
        """Starts to compile a candidate that `call` may be asked for."""
        if choice.tobytes() not in self._ahead:
            pool = ThreadPoolExecutor(1)
            with suppress(Exception):  # `call` will meet it again, and name it.
                self._ahead[choice.tobytes()] = pool.submit(self._lowered(choice).compile)
            pool.shutdown(wait=False)

    def call(self, choice: np.ndarray) -> Executable:
        """The compiled candidate. Raises `Rejected` if it fails or gives other outputs."""
        if not choice.any():
            return self.default
        try:
            ahead = self._ahead.pop(choice.tobytes(), None)
            call = ahead.result() if ahead else self._lowered(choice).compile()
            if excess := self._excess(call):
                raise Rejected(f"it {excess}")
            outputs, _ = call.run()
        except Rejected:
            raise
        except Exception as error:  # The user's function and the compiler may raise anything.
            raise Rejected(first_line(error)) from None
        self._check.verify(outputs, call.program if self._space.kind == "tile" else None)
        return call

    def verify_winner(self, call: Executable) -> None:
        """The closer check of a candidate that is about to be the answer. Raises `Rejected`."""
        if self._space.kind == "tile":
            self._check.verify_winner(call.run()[0], call.program)

    def is_right(self, choice: np.ndarray) -> bool:
        try:
            self.verify_winner(self.call(choice))
        except Rejected:
            return False
        return True

    def _lowered(self, choice: np.ndarray) -> Executable:
        options = self._space.compiler_options_of(choice)
        return Executable(self._space.compiled(choice), self._arguments, self._repeats, options)

    def _excess(self, call: Executable) -> str | None:
        if self._memory is None or call.memory <= self._memory:
            return None
        return f"needs {call.memory:,} bytes, and memory is {self._memory:,.0f}"


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


def device_name(device: Any = None) -> str:
    """The kind of a device, or the default's. JAX calls every processor "cpu", so that has more."""
    device = device or jax.devices()[0]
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
    end = time.perf_counter() + TURN_SECONDS
    while len(seconds) < 2 or (time.perf_counter() < end and len(seconds) < MAX_CALLS):
        seconds.append(call.seconds())
    return min(seconds)


def _timed(executable: Any, *arguments: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    outputs = jax.block_until_ready(executable(*arguments))
    return outputs, time.perf_counter() - began
