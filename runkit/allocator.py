"""Keeps a training step's scratch memory between steps, on XLA's CPU back end under glibc.

XLA allocates that memory afresh for every step. glibc takes so large a block straight from the
kernel and gives it straight back, so every step faults in and zeroes hundreds of megabytes.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import jax

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
_KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
_USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}
"""Where glibc's own adjustments end. It makes none once any of these has been set."""


def run_on_calling_thread() -> None:
    """Only the main thread's heap can hold a large block. JAX reads this once, as it starts."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Steps all have one size, so the heap stops growing. Other work would fragment it."""
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
