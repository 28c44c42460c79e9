"""python -m skipnet essays train"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import HostOptions, RecipeOptions
from runkit.errors import UserError
from runkit.settings import part_of
from skipnet.essays.commands.common import describe_report
from skipnet.essays.results import TrainReport
from skipnet.essays.settings import TrainSettings

describe = describe_report


@dataclass(frozen=True, kw_only=True)
class Flags(TrainSettings, HostOptions, RecipeOptions):
    """Train a scorer, and report on essays that it never saw. The same command resumes a run."""

    TO_SAVE_MEMORY = "lower --batch-size, in a new --out"

    data: Path | None = None
    """A CSV, TSV, xlsx or JSON Lines table of scored essays."""
    out: Path | None = None
    """The run directory."""
    folds: Path | None = None
    """The folder of fold_N_train_ids.txt, and dev and test. By default, folds/ beside --data."""


def main(flags: Flags) -> TrainReport:
    if flags.data is None or flags.out is None:
        raise UserError("give --data, the scored essays, and --out, the folder for the run")
    from skipnet.essays.training.pipeline import train

    return train(part_of(flags, TrainSettings), flags.data, flags.out, flags.folds)
