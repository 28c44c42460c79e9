"""Streams a zip member through ISA-L, several times as fast as zipfile.

That matters because a layout collection inflates to 250 GB. ISA-L reads gzip, which is a
deflated zip member's own bytes between another header and trailer.
"""

import io
import struct
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from isal import igzip

_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field.
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(7)
_PIECE_BYTES = 1 << 16


def open_member(archive: zipfile.ZipFile, file: BinaryIO, name: str) -> Any:
    """`file` is the one that `archive` reads. Open one member at a time."""
    info = archive.getinfo(name)
    if info.compress_type != zipfile.ZIP_DEFLATED:
        return archive.open(info)
    return igzip.open(_Joined(_as_gzip(file, info)))


def _as_gzip(file: BinaryIO, info: zipfile.ZipInfo) -> Iterator[bytes]:
    file.seek(info.header_offset)
    file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), io.SEEK_CUR)
    yield _GZIP_HEADER
    for left in range(info.compress_size, 0, -_PIECE_BYTES):
        yield file.read(min(left, _PIECE_BYTES))
    yield struct.pack("<II", info.CRC, info.file_size % 2**32)


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, b""

    def readinto(self, buffer: Any) -> int:
        piece = self._rest or next(self._pieces, b"")
        taken, self._rest = piece[: len(buffer)], piece[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)
