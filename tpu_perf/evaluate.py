"""python -m tpu_perf.evaluate"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import Result, run_command
from tpu_perf.data.collection import Collection, Split
from tpu_perf.display import describe_collections
from tpu_perf.options import DataOptions, ScoreOptions


@dataclass(frozen=True, kw_only=True)
class Flags(DataOptions, ScoreOptions):
    """Measure runs, or your own scores, on a labelled split. --json adds each graph."""

    split: Split = "valid"
    collection: tuple[Collection, ...] = ()
    """Default: those that the runs trained on."""
    rows: Path | None = None
    """A JSON file of the row numbers to score in each graph of one collection, as in the TpuGraphs
    paper, or a folder of files with names like xla_default.json."""


def main(options: Flags) -> Result:
    from tpu_perf.jobs.evaluation import evaluate

    selection = options.data, options.split, options.collection, options.rows
    return evaluate(options.run, *selection, scores=options.scores)


def describe(result: Result) -> str:
    return describe_collections(result)


if __name__ == "__main__":
    run_command(Flags, main, describe)
