"""python -m tpu_perf.submit"""

from dataclasses import dataclass
from pathlib import Path

from runkit.command import Result, run_command
from tpu_perf.display import describe_submission
from tpu_perf.options import SubmissionOptions


@dataclass(frozen=True, kw_only=True)
class Submit(SubmissionOptions):
    """Write a Kaggle submission. Several runs of one collection are ensembled."""

    run: tuple[Path, ...]
    out: Path = Path("submission.csv")
    sample: Path | None = None
    """Kaggle's sample, whose IDs are checked off. Default: sample_submission.csv in --data."""


def main(options: Submit) -> Result:
    from tpu_perf.jobs.submission import submit

    return submit(
        options.run, options.data, options.out, transfer=options.transfer, sample=options.sample
    )


if __name__ == "__main__":
    run_command(Submit, main, describe_submission)
