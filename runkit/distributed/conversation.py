"""Messages between hosts, through the key-value store of JAX's coordinator.

A collective would queue behind the training step, and time out while the leader works alone.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import jax
import msgpack
import numpy as np
from jax._src.distributed import global_state  # The store has no public name.
from jax.errors import JaxRuntimeError

from runkit.errors import UserError

PIECE_BYTES = 1 << 20
POLL_MILLISECONDS = 1000


class Conversation:
    """A context manager. Leaving it with an error makes the other hosts raise one too."""

    def __init__(self, number: int) -> None:
        if global_state.client is None:
            raise UserError(
                f"this is one of {jax.process_count()} hosts; run the command on all of them with "
                "--distributed, or call jax.distributed.initialize() first"
            )
        self._store: Any = global_state.client
        self._name, self._turn = f"runkit/{number}", 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.turn(None, lambda _: None)
            return
        with suppress(JaxRuntimeError):  # The first cause stands.
            cause = f"host {jax.process_index()}: {str(error) or 'interrupted'}"
            self._store.key_value_set(f"{self._name}/failure", cause)

    def turn(self, value: Any, reply_to: Callable[[list[Any]], Any]) -> Any:
        """Every host sends a value, and gets the leader's reply to the list of them."""
        self._turn += 1
        topic = f"{self._name}/{self._turn}"
        if host := jax.process_index():
            self._send(f"{topic}/{host}", value)
            return self._receive(f"{topic}/reply")
        others = [self._receive(f"{topic}/{host}") for host in range(1, jax.process_count())]
        # Whoever has spoken in this turn has read the last one.
        self._store.key_value_delete(f"{self._name}/{self._turn - 1}")
        self._send(f"{topic}/reply", reply := reply_to([value, *others]))
        return reply

    def _send(self, key: str, value: Any) -> None:
        data = msgpack.packb(value, default=_packed_array)
        starts = range(PIECE_BYTES, len(data) + 1, PIECE_BYTES)
        for start in [*starts, 0]:  # The reader waits for the first piece, so it goes last.
            self._store.key_value_set_bytes(f"{key}/{start}", data[start : start + PIECE_BYTES])

    def _receive(self, key: str) -> Any:
        data = bytearray()
        while len(piece := self._wait_for(f"{key}/{len(data)}")) == PIECE_BYTES:
            data += piece
        return msgpack.unpackb(data + piece, ext_hook=_unpacked_array)

    def _wait_for(self, key: str) -> bytes:
        while True:
            try:
                return self._store.blocking_key_value_get_bytes(key, POLL_MILLISECONDS)
            except JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise UserError("lost the other hosts; start them all again") from error
            with suppress(JaxRuntimeError):
                raise UserError(self._store.key_value_try_get(f"{self._name}/failure"))


def _packed_array(array: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(0, msgpack.packb([array.dtype.name, array.shape, array.tobytes()]))


def _unpacked_array(code: int, data: bytes) -> np.ndarray:
    dtype, shape, values = msgpack.unpackb(data)
    return np.frombuffer(values, dtype).reshape(shape).copy()
