"""python -m skipnet essays score"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from runkit.settings import part_of
from skipnet.essays.commands.common import RunFlags
from skipnet.essays.results import ScoredFile
from skipnet.essays.settings import EssayColumns


@dataclass(frozen=True, kw_only=True)
class Flags(EssayColumns, RunFlags):
    """Copy a table to a CSV file, with a score or a reason for human review on each row."""

    file: tyro.conf.Positional[Path]
    out: Path


def main(flags: Flags) -> ScoredFile:
    from skipnet.essays.jobs import score_file

    columns = part_of(flags, EssayColumns)
    return score_file(flags.scorer(), flags.file, flags.out, columns, flags.prompt)


def describe(result: ScoredFile) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in result["review_reasons"].items())
    return f"wrote {result['essays']:,} rows to {result['out']}; for review: {reasons or 'none'}"
