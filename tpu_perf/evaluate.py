"""python -m tpu_perf.evaluate"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import run_command
from tpu_perf.data.collection import Collection, Split
from tpu_perf.display import describe_collections as describe
from tpu_perf.options import DataOptions, ScoreOptions
from tpu_perf.results import Evaluation


@dataclass(frozen=True, kw_only=True)
class Flags(DataOptions, ScoreOptions):
    """Measure runs, or your own scores, on a labelled split. --json adds each graph."""

    split: Split = "valid"
    collection: tuple[Collection, ...] = ()
    """Default: those that the runs trained on."""
    rows: Path | None = None
    """A JSON file of the row numbers to score in each graph of one collection, as in the TpuGraphs
    paper, or a folder of files with names like xla_default.json."""


def main(flags: Flags) -> Evaluation:
    from tpu_perf.jobs.evaluation import evaluate

    selection = flags.data, flags.split, flags.collection, flags.rows
    return evaluate(flags.run, *selection, scores=flags.scores)


if __name__ == "__main__":
    run_command(Flags, main, describe)
