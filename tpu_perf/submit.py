"""python -m tpu_perf.submit"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import Result, run_command
from tpu_perf.display import describe_submission
from tpu_perf.options import ScoreOptions, SubmissionOptions


@dataclass(frozen=True, kw_only=True)
class Flags(SubmissionOptions, ScoreOptions):
    """Write a Kaggle submission. Several runs of one collection are ensembled."""

    out: Path = Path("submission.csv")
    sample: Path | None = None
    """Kaggle's sample, whose IDs are checked off. Default: sample_submission.csv in --data."""


def main(options: Flags) -> Result:
    from tpu_perf.jobs.submission import submit

    return submit(
        options.run,
        options.data,
        options.out,
        transfer=options.transfer,
        sample=options.sample,
        scores=options.scores,
    )


def describe(result: Result) -> str:
    return describe_submission(result)


if __name__ == "__main__":
    run_command(Flags, main, describe)
