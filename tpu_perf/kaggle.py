"""python -m tpu_perf.kaggle"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import HostOptions, run_command
from runkit.cli.console import table
from tpu_perf.display import describe_submission
from tpu_perf.options import SubmissionOptions
from tpu_perf.results import Submission


@dataclass(frozen=True, kw_only=True)
class Flags(HostOptions, SubmissionOptions):
    """Train all five collections and write the submission. The same command resumes it."""

    out: Path = Path("runs/kaggle")
    """Receives a run per collection, and submission.csv."""
    recipes: Path = Path("configs")
    """The folder with a recipe per collection."""
    seed: int = 0
    max_minutes: float | None = None
    """Training time for all collections together."""


def main(flags: Flags) -> Submission:
    from tpu_perf.jobs.competition import kaggle

    return kaggle(
        flags.data,
        flags.out,
        recipes=flags.recipes,
        seed=flags.seed,
        max_minutes=flags.max_minutes,
        transfer=flags.transfer,
    )


def describe(result: Submission) -> str:
    return f"validation\n{table(result['collections'])}\n{describe_submission(result)}"


if __name__ == "__main__":
    run_command(Flags, main, describe)
