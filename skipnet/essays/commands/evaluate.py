"""python -m skipnet essays evaluate"""

from dataclasses import dataclass
from pathlib import Path

from runkit.settings import part_of
from skipnet.essays.commands.common import RunFlags, describe_report
from skipnet.essays.results import Report
from skipnet.essays.settings import ScoredColumns

describe = describe_report


@dataclass(frozen=True, kw_only=True)
class Flags(ScoredColumns, RunFlags):
    """Report a run's agreement with the human scores in a file."""

    data: Path
    out: Path | None = None
    """The page, with its JSON beside it. By default, RUN/evaluations/NAME_OF_DATA.html."""
    include_seen: bool = False
    """Also count the essays that the run was trained on, which makes the figures too high."""


def main(flags: Flags) -> Report:
    from skipnet.essays.jobs import evaluate

    out = flags.out or flags.run / "evaluations" / f"{flags.data.stem}.html"
    columns = part_of(flags, ScoredColumns)
    return evaluate(
        flags.scorer(columns), flags.data, out, columns, flags.prompt, flags.include_seen
    )
