"""Flags that several commands share. Commands import their job late, so `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import Options


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    data: Path | None = None
    """A folder that holds npz/ or npz_all/npz/, or is npz/. Default: download the archives."""


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(Options):
    run: tuple[Path, ...] = ()
    """One run directory, or several to ensemble."""
    scores: Path | None = None
    """In place of --run: an .npz file of your own scores, with an array for each Kaggle ID."""


@dataclass(frozen=True, kw_only=True)
class SubmissionOptions(DataOptions):
    transfer: bool = False
    """Score a layout collection that has no run with the other layout runs."""
