"""Where files live: on a disk, in the cache, or in a bucket.

safetensors and ONNX Runtime read only local files. So work on a bucket is done on a copy in the
cache, which is brought up to date when it is opened, and whose every change is written back.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runkit.errors import UserError

LOCK, PARTIAL_SUFFIX = ".lock", ".partial"
MAX_FETCHED_FILES, MAX_FETCHED_BYTES = 10_000, 50 * 10**9


def cache_root() -> Path:
    """Downloads, prepared data and compiled programs: all of it can be made again."""
    return Path(os.environ.get("RUNKIT_CACHE", "~/.cache/runkit")).expanduser()


def local_path(path: str | Path) -> Path:
    """The user's path itself, or for gs://bucket/name, a fresh local copy of what is there."""
    # `Path` keeps one slash of the two.
    if not (url := re.fullmatch(r"([a-zA-Z][a-zA-Z0-9+.-]+):/+(.*)", str(path))):
        return Path(path).expanduser()
    if url[1] != "gs" or len(parts := Path(url[2]).parts) < 2 or ".." in parts:
        raise UserError(f"{path}: such URLs are not supported; give a path, or gs://BUCKET/NAME")
    _fetch(copy := _copies().joinpath(*parts))
    return copy


def in_bucket(path: Path) -> bool:
    return path.is_relative_to(_copies())


def with_urls(text: str) -> str:
    """`text` with each local copy named by its URL."""
    return text.replace(f"{_copies()}/", "gs://")


def write_back(file: Path) -> None:
    """If `file` is a bucket's, upload it whole or not at all."""
    if in_bucket(file):
        with _remote(file) as remote:
            partial = remote.with_name(file.name + PARTIAL_SUFFIX)
            type(remote)(file).copy(partial, overwrite=True).replace(remote)


def delete_from_bucket(path: Path) -> None:
    if in_bucket(path):
        with _remote(path) as remote:
            if remote.exists():
                remote.rmtree()


def _copies() -> Path:
    return cache_root().resolve() / "buckets"


@contextmanager
def _remote(copy: Path) -> Iterator[Any]:
    from etils import epath

    try:
        yield epath.Path(url := with_urls(str(copy)))
    except ImportError:
        raise UserError(f"{url}: buckets need gcsfs; pip install gcsfs") from None
    except UserError:
        raise
    except Exception as error:  # gcsfs and Google's credentials each have their own kinds.
        raise UserError(f"{url}: cannot be reached ({error}); check your access to it") from None


def _fetch(copy: Path) -> None:
    locks = [*copy.rglob(LOCK), *(folder / LOCK for folder in copy.parents)]
    training = [lock.parent for lock in locks if lock.is_file() and _is_held(lock)]
    with _remote(copy) as remote:
        files = {copy / file.relative_to(remote): (file, stat) for file, stat in _listed(remote)}
        held = [copy] if copy.is_file() else [x for x in copy.rglob("*") if x.is_file()]
        for path in {*held, *files}:
            # A run that this machine is training is newer here than in the bucket.
            if path.name == LOCK or any(map(path.is_relative_to, training)):
                continue
            if path in files:
                _download(*files[path], path)
            else:
                path.unlink()
    for folder, _, _ in copy.walk(top_down=False):
        if not any(folder.iterdir()):
            folder.rmdir()


def _listed(remote: Any) -> Iterator[tuple[Any, Any]]:
    pending, files, size = [remote] if remote.exists() else [], 0, 0
    while pending:
        if (stat := (path := pending.pop()).stat()).is_directory:
            pending += path.iterdir()
        elif not path.name.endswith(PARTIAL_SUFFIX):
            files, size = files + 1, size + stat.length
            yield path, stat
        if files + len(pending) > MAX_FETCHED_FILES or size > MAX_FETCHED_BYTES:
            raise UserError(
                f"{remote}: is over the limit of {MAX_FETCHED_FILES:,} files or "
                f"{MAX_FETCHED_BYTES / 1e9:.0f} GB; mount the bucket, and give its path"
            )


def _download(file: Any, stat: Any, path: Path) -> None:
    if path.exists() and (path.stat().st_size, path.stat().st_mtime) == (stat.length, stat.mtime):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # Times are in whole seconds, so a file that is this new could change and keep its time.
    settled = 0 < stat.mtime < time.time() - 2
    file.copy(partial := path.with_name(path.name + PARTIAL_SUFFIX), overwrite=True)
    if settled:
        os.utime(partial, (stat.mtime, stat.mtime))
    partial.replace(path)


def _is_held(lock: Path) -> bool:
    from filelock import FileLock, Timeout

    try:
        with FileLock(lock).acquire(blocking=False):
            return False
    except Timeout:
        return True
