"""Several hosts at work on one run.

All of them run the same program. The leader alone touches the run directory and tells the others
what it finds, so the hosts need share no disk and cannot see two versions of a file.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
from jax.experimental import multihost_utils

from runkit.distributed.conversation import Conversation
from runkit.errors import UserError

SECONDS_TO_GIVE_UP = 60
"""On a host that has stopped answering."""

_current: ContextVar[Conversation | None] = ContextVar("conversation", default=None)
_numbers = itertools.count()


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """With no coordinator, JAX asks the TPU pod or the cluster for all three."""
    jax.config.update("jax_enable_preemption_service", False)  # The loop handles SIGTERM.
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
    if jax.process_count() == 1 or _current.get():
        yield
        return
    with Conversation(next(_numbers)) as conversation, _in(conversation):
        yield


def count() -> int:
    return jax.process_count() if _current.get() else 1


def share(total: int) -> slice:
    """This host's part of `total` items."""
    index = jax.process_index() if _current.get() else 0
    return slice(total * index // count(), total * (index + 1) // count())


def gather[T](value: T) -> list[T]:
    """Every host's value, the leader's first."""
    conversation = _current.get()
    return conversation.turn(value, lambda values: values) if conversation else [value]


def on_leader[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """The leader alone calls it, and every host gets the result: plain values and arrays."""

    @functools.wraps(function)
    def led(*args: P.args, **kwargs: P.kwargs) -> T:
        conversation = _current.get()
        with _in(None):
            call = functools.partial(function, *args, **kwargs)
            return conversation.turn(None, lambda _: call()) if conversation else call()

    return led


@contextmanager
def _in(conversation: Conversation | None) -> Iterator[None]:
    token = _current.set(conversation)
    try:
        yield
    finally:
        _current.reset(token)
