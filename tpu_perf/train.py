"""python -m tpu_perf.train"""

from dataclasses import dataclass, fields
from pathlib import Path

from runkit.cli.command import HostOptions, RecipeOptions, run_command
from tpu_perf.display import describe_collections
from tpu_perf.options import DataOptions
from tpu_perf.results import Training
from tpu_perf.settings import TrainSettings


@dataclass(frozen=True, kw_only=True)
class Flags(HostOptions, RecipeOptions, DataOptions, TrainSettings):
    """Train a ranker and report its validation metrics. The same command resumes it."""

    TO_SAVE_MEMORY = "lower --graphs-per-step or --configs-per-graph, in a new --out"

    out: Path | None = None
    """The run directory. Default: runs/<collection>."""
    extend: bool = False
    """Go on with the run in --out until the larger --steps or --max-minutes given."""


def main(flags: Flags) -> Training:
    from tpu_perf.jobs.training.run import train

    settings = {field.name: getattr(flags, field.name) for field in fields(TrainSettings)}
    return train(TrainSettings(**settings), flags.data, flags.out, extend=flags.extend)


def describe(result: Training) -> str:
    return f"validation of {result['run']}\n{describe_collections(result)}"


if __name__ == "__main__":
    run_command(Flags, main, describe)
