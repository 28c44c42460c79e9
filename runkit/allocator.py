"""The C library's memory allocator, set up for training on a CPU."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Otherwise glibc returns each step's scratch memory, and the next step faults it in again.

    This lasts for the whole process, so only commands call it, and before JAX starts its threads.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
