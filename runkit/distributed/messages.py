"""Plain values and arrays of any size, passed between hosts by JAX's collectives."""

from typing import Any

import jax
import msgpack
import numpy as np
from jax.experimental import multihost_utils

PAGE_BYTES = 1 << 16
"""Messages are padded to whole pages, so that few sizes are compiled."""


def all_gather(value: Any) -> list[Any]:
    """Every host's value, in the hosts' order. None costs nothing to send."""
    own = b"" if value is None else msgpack.packb(value, default=_packed_array)
    sizes = multihost_utils.process_allgather(np.uint32(len(own))).tolist()
    return [_broadcast(own, size, host) if size else None for host, size in enumerate(sizes)]


def _broadcast(own: bytes, size: int, host: int) -> Any:
    is_source = host == jax.process_index()
    pages = (own if is_source else b"").ljust(size + -size % PAGE_BYTES, b"\0")
    words = multihost_utils.broadcast_one_to_all(np.frombuffer(pages, np.uint32), is_source)
    return msgpack.unpackb(words.tobytes()[:size], ext_hook=_unpacked_array)


def _packed_array(array: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(0, msgpack.packb([array.dtype.name, array.shape, array.tobytes()]))


def _unpacked_array(code: int, data: bytes) -> np.ndarray:
    dtype, shape, values = msgpack.unpackb(data)
    return np.frombuffer(values, dtype).reshape(shape).copy()
