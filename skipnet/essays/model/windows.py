"""Essays cut into windows, and windows packed into rows of one length."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

SLOTS = 8
"""The most windows in a row."""


class Rows(NamedTuple):
    tokens: Int[Array, "rows tokens"]
    positions: Int[Array, "rows tokens"]
    segments: Int[Array, "rows tokens"]
    """A token's slot, counted from 1; -1 for padding."""

    @property
    def members(self) -> Bool[Array, "rows slots tokens"]:
        return self.segments[:, None] == np.arange(1, SLOTS + 1)[:, None]


class Packed(NamedTuple):
    rows: Rows
    essays: Int[Array, "rows slots"]
    shares: Float[Array, "rows slots"]
    """How much of its essay a window is; 0 for an empty slot."""


def windows_of(framed: np.ndarray, window: int) -> list[np.ndarray]:
    """Cuts an essay into windows. Each gets its first and last tokens: [CLS] and [SEP]."""
    body, room = framed[1:-1], window - 2
    starts = range(0, max(1, len(body)), room)
    return [np.concatenate([framed[:1], body[at : at + room], framed[-1:]]) for at in starts]


def pack(essays: Sequence[Sequence[np.ndarray]], window: int) -> Packed:
    """Packs each essay's windows, the longest first, each into the row that it fills best."""
    pieces = [
        (essay, piece, len(piece) / total)
        for essay, windows in enumerate(essays)
        for total in [sum(map(len, windows))]
        for piece in windows
    ]
    pieces.sort(key=lambda entry: -len(entry[1]))
    places = _best_fit([len(piece) for _, piece, _ in pieces], window)
    count = 1 + max(row for row, _, _ in places)
    tokens, positions = np.zeros((2, count, window), np.int32)
    segments = np.full((count, window), -1, np.int32)
    owners, shares = np.zeros((count, SLOTS), np.int32), np.zeros((count, SLOTS), np.float32)
    for (essay, piece, share), (row, slot, start) in zip(pieces, places, strict=True):
        span = row, slice(start, start + len(piece))
        tokens[span], positions[span], segments[span] = piece, np.arange(len(piece)), slot + 1
        owners[row, slot], shares[row, slot] = essay, share
    return Packed(Rows(tokens, positions, segments), owners, shares)  # type: ignore[arg-type]


def _best_fit(lengths: list[int], window: int) -> list[tuple[int, int, int]]:
    """The row, slot and first position of each."""
    by_room: list[list[tuple[int, int]]] = [[] for _ in range(window)]
    new_rows, places = itertools.count(), []
    for length in lengths:
        room = next((room for room in range(length, window) if by_room[room]), window)
        row, slot = by_room[room].pop() if room < window else (next(new_rows), 0)
        places.append((row, slot, window - room))
        if slot + 1 < SLOTS:
            by_room[room - length].append((row, slot + 1))
    return places
