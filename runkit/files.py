"""Where caches live, and how to write a file that is either whole or absent."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runkit.errors import UserError

PARTIAL_SUFFIX = ".partial"
MAX_TEXT_BYTES = 2 * 10**9


def cache_root() -> Path:
    """Downloads, prepared data and compiled programs: all of it can be made again."""
    return Path(os.environ.get("RUNKIT_CACHE", "~/.cache/runkit")).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def within_limit(path: Path) -> Path:
    """For a file that is about to be read whole."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(
            f"{path}: is over the limit of {MAX_TEXT_BYTES / 1e9:.0f} GB; give a part of it"
        )
    return path


def read_text(path: Path) -> str:
    try:
        return within_limit(path).read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path}: not UTF-8 ({error}); save it as UTF-8") from None


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")
