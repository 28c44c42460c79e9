"""What the cache keeps for a model."""

import hashlib
from pathlib import Path

from runkit.storage.paths import cache_root

DRAFT_SYSTEM = "skipnet.lm draft head"


def identity(*files: Path) -> str:
    """Changes when any of the files does, without reading them."""
    stats = [(str(f.resolve()), (s := f.stat()).st_size, s.st_mtime_ns) for f in files]
    return hashlib.sha256(repr(stats).encode()).hexdigest()[:16]


def model_files(folder: Path) -> list[Path]:
    return [folder / "config.json", *sorted(folder.glob("*.safetensors"))]


def drafts_folder(folder: Path) -> Path:
    return cache_root() / "drafts" / identity(*model_files(folder))


def latest_draft_run(folder: Path) -> Path | None:
    """Of those that have finished for the model in `folder`."""
    summaries = drafts_folder(folder).glob("*/summary.json")
    latest = max(summaries, key=lambda path: path.stat().st_mtime_ns, default=None)
    return latest and latest.parent
