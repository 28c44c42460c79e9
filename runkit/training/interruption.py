"""Lets a run reach a safe point before it stops."""

import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import orbax.checkpoint as ocp

from runkit.distributed import hosts

_steps = itertools.count()
"""JAX needs a number that only rises, and each stage counts its own steps from zero."""


@contextmanager
def deferred_interruption() -> Iterator[Callable[[], bool]]:
    """Yields a function to call after each step, which says whether to stop there.

    Ctrl-C asks for a stop, and so does the SIGTERM that a preempted machine gets. A second signal
    interrupts at once. One that the block never saw interrupts at its end.
    """
    asked, alone = threading.Event(), hosts.count() == 1

    def ask(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        if not alone:  # JAX's own handler has the hosts agree on a step, in the background.
            signal.raise_signal(signal.SIGTERM)

    signals = [signal.SIGINT, signal.SIGTERM] if alone else [signal.SIGINT]
    if threading.current_thread() is not threading.main_thread():
        signals = []
    heeded = [number for number in signals if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, ask) for number in heeded}
    try:
        yield asked.is_set if alone else lambda: ocp.utils.reached_preemption(next(_steps))
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if asked.is_set():
        raise KeyboardInterrupt
