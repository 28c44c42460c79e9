"""python -m skipnet essays score"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from runkit.errors import UserError
from runkit.settings import part_of
from skipnet.essays.commands.common import RunFlags
from skipnet.essays.results import NEUTRAL_WORDS, ScoredFile
from skipnet.essays.settings import EssayColumns


@dataclass(frozen=True, kw_only=True)
class Flags(EssayColumns, RunFlags):
    """Copy a table, with a score or a reason for human review on each row."""

    file: tyro.conf.Positional[Path | None] = None
    """The same as --data."""
    data: Path | None = None
    """The table of essays."""
    out: Path
    """A .csv or .xlsx file. An .xlsx keeps the sheets of a workbook that you gave."""
    review: float = 0
    """Also flag the least certain essays, until this share of them is flagged."""
    reasons_from: Path | None = None
    """A table of marked essays, beside which each score is explained."""


def main(flags: Flags) -> ScoredFile:
    if not (data := flags.data or flags.file) or (flags.data and flags.file):
        raise UserError("give one table of essays, as --data FILE")
    from skipnet.essays.jobs import score_file

    columns = part_of(flags, EssayColumns)
    return score_file(
        flags.scorer(columns),
        data,
        flags.out,
        columns,
        flags.prompt,
        review=flags.review,
        reasons_from=flags.reasons_from,
    )


def describe(result: ScoredFile) -> str:
    counts = result["review_reasons"].items()
    reasons = ", ".join(f"{n:,} {NEUTRAL_WORDS.get(reason, reason)}" for reason, n in counts)
    return f"wrote {result['essays']:,} rows to {result['out']}; for review: {reasons or 'none'}"
