"""Several hosts at work on one run.

All of them run the same program. The leader alone touches the run directory and tells the others
what it finds, so the hosts need share no disk and cannot see two versions of a file.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import multihost_utils

from runkit.allocator import run_on_calling_thread
from runkit.distributed.messages import all_gather
from runkit.errors import UserError

SECONDS_TO_GIVE_UP = 60
"""On a host that has stopped answering."""


@dataclass
class _Team:
    listening: bool = True
    """Whether the other hosts' next collective is an `exchange`, which can tell of a failure."""

    def exchange(self, value: Any) -> list[Any]:
        listening, self.listening = self.listening, False  # It is two collectives long.
        messages = [x or {} for x in all_gather(None if value is None else {"value": value})]
        if failure := next((x["failure"] for x in messages if "failure" in x), None):
            raise UserError(failure)
        self.listening = listening
        return [message.get("value") for message in messages]

    def fail(self, error: BaseException) -> None:
        self.listening = False
        all_gather({"failure": f"host {jax.process_index()}: {str(error) or 'interrupted'}"})


_current: ContextVar[_Team | None] = ContextVar("team", default=None)


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """With no coordinator, JAX asks the TPU pod or the cluster for all three."""
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate" if coordinator else None,
            # By default it would listen on every interface, and it checks no credentials.
            coordinator_bind_address=coordinator,
            heartbeat_timeout_seconds=SECONDS_TO_GIVE_UP,
            shutdown_timeout_seconds=SECONDS_TO_GIVE_UP,
        )
    except ValueError as error:
        raise UserError(
            f"cannot join the other hosts ({error}); outside a TPU pod or a cluster, give "
            "--coordinator, --processes and --process-id"
        ) from None
    # CPUs connect at their first collective, and wait for less time than compiling can take.
    multihost_utils.sync_global_devices("joined")


@contextmanager
def together() -> Iterator[None]:
    """Inside, all hosts must make the same calls to this module. An error on one stops them all."""
    run_on_calling_thread()  # Every training job begins here, and the next line starts JAX.
    if jax.process_count() == 1 or _current.get():
        yield
        return
    if not jax.distributed.is_initialized():
        raise UserError(
            f"this is one of {jax.process_count()} hosts; run the command on all of them with "
            "--distributed, or call jax.distributed.initialize() first"
        )
    try:
        with _in(team := _Team()):
            yield
    except BaseException as error:
        if team.listening:
            team.fail(error)
        raise
    team.exchange(None)


@contextmanager
def stepping() -> Iterator[None]:
    """Hosts that wait inside a compiled step cannot hear of an error. JAX ends them instead."""
    team = _current.get() or _Team()
    team.listening = False
    yield
    team.listening = True


def count() -> int:
    """The hosts that are at work together here."""
    return jax.process_count() if _current.get() else 1


def share(total: int) -> slice:
    """This host's part of `total` items."""
    index = jax.process_index() if _current.get() else 0
    return slice(total * index // count(), total * (index + 1) // count())


def gather[T](value: T) -> list[T]:
    """Every host's value, the leader's first."""
    return team.exchange(value) if (team := _current.get()) else [value]


def on_leader[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """The leader alone calls it, and every host gets the result: plain values and arrays."""

    @functools.wraps(function)
    def led(*args: P.args, **kwargs: P.kwargs) -> T:
        if not (team := _current.get()):
            return function(*args, **kwargs)
        try:
            with _in(None):
                result = None if jax.process_index() else function(*args, **kwargs)
        except BaseException as error:
            team.fail(error)
            raise
        return team.exchange(result)[0]

    return led


@contextmanager
def _in(team: _Team | None) -> Iterator[None]:
    token = _current.set(team)
    try:
        yield
    finally:
        _current.reset(token)
