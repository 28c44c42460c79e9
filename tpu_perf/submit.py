"""python -m tpu_perf.submit"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import run_command
from tpu_perf.display import describe_submission as describe
from tpu_perf.options import ScoreOptions, SubmissionOptions
from tpu_perf.results import Submission


@dataclass(frozen=True, kw_only=True)
class Flags(SubmissionOptions, ScoreOptions):
    """Write a Kaggle submission. Several runs of one collection are ensembled."""

    out: Path = Path("submission.csv")
    sample: Path | None = None
    """Kaggle's sample, whose IDs are checked off. Default: sample_submission.csv in --data."""


def main(flags: Flags) -> Submission:
    from tpu_perf.jobs.submission import submit

    return submit(
        flags.run,
        flags.data,
        flags.out,
        transfer=flags.transfer,
        sample=flags.sample,
        scores=flags.scores,
    )


if __name__ == "__main__":
    run_command(Flags, main, describe)
