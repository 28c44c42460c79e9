"""Reading within limits, and writing a file that is either whole or absent."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from runkit.errors import UserError
from runkit.storage.paths import PARTIAL_SUFFIX, delete_from_bucket, local_path, write_back

MAX_TEXT_BYTES, MAX_LINES = 2 * 10**9, 5_000_000


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only if the block finishes."""
    path = local_path(path)
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
        write_back(path)
    except OSError as error:
        raise write_failure(path, error) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_to_cache(path: Path, pieces: Iterable[bytes | bytearray]) -> None:
    """Write a file that can be made again, so a full disk is no error."""
    # Each process writes a file of its own, so two that start together cannot mix theirs.
    own = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError, UserError):
        with replacing(own) as partial, partial.open("wb") as file:
            file.writelines(pieces)
        own.replace(path)


@contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` only if the block finishes.

    Raises:
        UserError: Unless `path` is missing or an empty folder.
    """
    path = local_path(path).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path}: exists, and is not an empty folder; choose a new --out")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f"{path.name}.", path.parent) as private:
            # A temporary folder itself can be read only by its owner.
            (partial := Path(private, path.name)).mkdir()
            yield partial
            partial.replace(path)
    except OSError as error:
        raise write_failure(path, error) from None
    for file in path.iterdir():
        write_back(file)


def remove(path: Path) -> None:
    """Delete a file or a folder of a run, if it is there."""
    delete_from_bucket(path)
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_failure(path: Path, error: Exception) -> UserError:
    # Native libraries bury the system's own words in a long account of their work.
    known = (os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    cause = next((words for words in known if words in str(error)), error)
    return UserError(
        f"{path}: cannot be written ({cause}); check the disk's space and permissions, and run "
        "the same command again"
    )


def within_limit(path: Path) -> Path:
    """For a file that is about to be read whole."""
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise UserError(
            f"{path}: is over the limit of {MAX_TEXT_BYTES / 1e9:.0f} GB; give a part of it"
        )
    # A short line takes far more memory as a row than as bytes.
    if size > MAX_LINES and any(lines > MAX_LINES for lines in accumulate(_line_counts(path))):
        raise UserError(f"{path}: is over the limit of {MAX_LINES:,} lines; give a part of it")
    return path


def _line_counts(path: Path) -> Iterator[int]:
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            yield chunk.count(b"\n")


def read_text(path: Path) -> str:
    try:
        return within_limit(path).read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path}: not UTF-8 ({error}); save it as UTF-8") from None


def read_json(path: Path, fix: str = "restore it") -> dict[str, Any]:
    """An object that a run stored. Damage to it, or a key that it lacks, is a `UserError`."""

    class Stored(dict):
        def __missing__(self, key: str) -> Any:
            raise UserError(f"{path}: damaged (it has no '{key}'); {fix}")

    try:
        value = json.loads(within_limit(path).read_bytes(), object_hook=Stored)
    except ValueError as error:
        raise UserError(f"{path}: damaged ({error}); {fix}") from None
    if not (isinstance(value, dict) and value):
        raise UserError(f"{path}: damaged (it holds no values); {fix}")
    return value


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")
