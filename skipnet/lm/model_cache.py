"""What the cache keeps for a model: its int8 weights, and its draft heads."""

import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit.storage.files import write_to_cache
from runkit.storage.paths import cache_root

DRAFT_SYSTEM = "skipnet.lm draft head"
WEIGHTS_FORMAT = "int8-1"
"""Change it whenever quantising gives other numbers."""
MODELS_KEPT = 4
ALIGNMENT = 64
"""XLA's CPU back end uses an array in place if it starts at a multiple of this."""


def model_files(folder: Path) -> list[Path]:
    return [folder / "config.json", *sorted(folder.glob("*.safetensors"))]


def mapped[T](sources: Sequence[Path], shapes: T, convert: Callable[[], T], on: Any) -> T:
    """What `convert` makes of `sources`, which is memory-mapped from the cache the next time.

    `shapes` is the same tree with no values. `on` is the sharding of every array.
    """
    blanks, structure = jax.tree.flatten(shapes)
    sizes = [blank.size * blank.dtype.itemsize for blank in blanks]
    starts = np.cumsum([0, *(size + -size % ALIGNMENT for size in sizes)]).tolist()
    path = cache_root() / "weights" / f"{_identity(sources, WEIGHTS_FORMAT, starts)}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):  # Missing, or cut short.
        stored = np.asarray(np.load(path, mmap_mode="r"))
        arrays = [
            stored[start : start + size].view(blank.dtype).reshape(blank.shape)
            for blank, start, size in zip(blanks, starts, sizes, strict=False)
        ]
        os.utime(path)
        return jax.tree.unflatten(structure, jax.device_put(arrays, on, may_alias=True))
    converted = convert()
    write_to_cache(path, _as_npy(jax.tree.leaves(converted), starts[-1]))
    with contextlib.suppress(OSError):
        for stale in _oldest_first(path.parent, "*.npy")[:-MODELS_KEPT]:
            stale.unlink()
    return converted


def drafts_folder(folder: Path) -> Path:
    return cache_root() / "drafts" / _identity(model_files(folder))


def latest_draft_run(folder: Path) -> Path | None:
    """Of those that have finished for the model in `folder`."""
    summaries = _oldest_first(drafts_folder(folder), "*/summary.json")
    return summaries[-1].parent if summaries else None


def _as_npy(arrays: Sequence[jax.Array], size: int) -> Iterator[bytes]:
    fields = {"descr": "|u1", "fortran_order": False, "shape": (size,)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
    yield header.getvalue()
    for array in arrays:
        yield np.asarray(array).tobytes() + bytes(-array.nbytes % ALIGNMENT)


def _oldest_first(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: path.stat().st_mtime_ns)


def _identity(files: Sequence[Path], *others: object) -> str:
    """Changes when any of the files does, without reading them."""
    stats = [(file.resolve(), file.stat()) for file in files]
    marks = [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    return hashlib.sha256(repr([marks, others]).encode()).hexdigest()[:16]
