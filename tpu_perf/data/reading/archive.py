"""Arrays out of an .npz file, whole or a few rows at a time, checked before they are read."""

import math
import struct
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from runkit.errors import UserError
from tpu_perf.data.reading.inflate import open_member

CHUNK_BYTES = 1 << 20
"""Small enough that every pass over a chunk hits the processor's cache."""

_BAD_ZIP = zipfile.BadZipFile, isal_zlib.error, struct.error, NotImplementedError, OSError, EOFError
_BAD_HEADER = tokenize.TokenError, SyntaxError, ValueError


class AtMost(NamedTuple):
    """An axis of any length up to a limit."""

    limit: int
    what: str


type Shape = tuple[int | AtMost, ...]


class Archive:
    """An open .npz file. Each read checks the array's type and shape before taking memory."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file, self._zip = file, zipfile.ZipFile(file)
        self.comment = self._zip.comment

    def __contains__(self, key: str) -> bool:
        return f"{key}.npy" in self._zip.namelist()

    def names(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self._zip.namelist()]

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.path}: {cause}")

    def checksums(self) -> list[tuple[str, int, int]]:
        """The name, size and CRC of each member, from the zip directory alone."""
        return sorted((m.filename, m.file_size, m.CRC) for m in self._zip.infolist())

    def numbers(self, key: str, shape: Shape) -> np.ndarray:
        with self._open(key, shape) as opened:
            array = _read_whole(*opened)
        if not np.isfinite(array).all():
            raise self.error(f"{key} holds NaN or infinity; repair or remove the file")
        return array

    def integers(self, key: str, shape: Shape) -> np.ndarray:
        array = self.numbers(key, shape)
        if array.dtype.kind == "f" and ((array != np.rint(array)) | (abs(array) >= 2**63)).any():
            raise self.error(f"{key} must hold whole numbers")
        return array.astype(np.int64)

    def row_chunks(self, key: str, shape: Shape) -> Iterator[np.ndarray]:
        """Stream an array that may be far larger than memory."""
        with self._open(key, shape) as (member, actual, column_major, dtype):
            if column_major:
                yield _read_whole(member, actual, column_major, dtype)
                return
            row_bytes = math.prod(actual[1:]) * dtype.itemsize
            step = max(1, CHUNK_BYTES // max(1, row_bytes))
            for start in range(0, actual[0], step):
                rows = min(step, actual[0] - start)
                yield np.frombuffer(member.read(rows * row_bytes), dtype).reshape(rows, *actual[1:])

    @contextmanager
    def _open(
        self, key: str, shape: Shape
    ) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        if key not in self:
            raise self.error(f"has no array '{key}'; is it a whole TPUGraphs file?")
        with open_member(self._zip, self._file, f"{key}.npy") as member:
            if np.lib.format.read_magic(member) == (1, 0):
                actual, column_major, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                actual, column_major, dtype = np.lib.format.read_array_header_2_0(member)
            if dtype.kind not in "biuf":
                raise self.error(f"{key} holds {dtype} values, not numbers")
            self._check_shape(key, actual, shape)
            yield member, actual, column_major, dtype
            member.read(1)  # The checksum is tested at the end of the stream.

    def _check_shape(self, key: str, actual: tuple[int, ...], shape: Shape) -> None:
        axes = list(zip(actual, shape, strict=False))
        if len(actual) != len(shape) or any(isinstance(s, int) and a != s for a, s in axes):
            expected = ", ".join(s.what if isinstance(s, AtMost) else str(s) for s in shape)
            raise self.error(f"{key} has shape {actual}, but should have ({expected})")
        for size, axis in axes:
            if isinstance(axis, AtMost) and size > axis.limit:
                raise self.error(f"has {size:,} {axis.what}; the limit is {axis.limit:,}")


def _read_whole(
    member: IO[bytes], shape: tuple[int, ...], column_major: bool, dtype: np.dtype
) -> np.ndarray:
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    if member.readinto(data) < len(data):  # type: ignore[attr-defined]
        raise EOFError("an array ends early")
    return data.view(dtype).reshape(shape, order="F" if column_major else "C")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Damage that is met anywhere inside the block becomes a `UserError`."""
    try:
        with path.open("rb") as file:
            yield Archive(path, file)
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"{path}: no such file") from None
    except PermissionError:
        raise
    except (*_BAD_ZIP, *_BAD_HEADER) as error:  # type: ignore[misc]  # isal's stub is wrong.
        raise UserError(
            f"{path}: truncated, damaged or not an .npz file ({error}); fetch it again"
        ) from None
