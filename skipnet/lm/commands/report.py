"""python -m skipnet lm report"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runkit.cli.command import Options

if TYPE_CHECKING:
    from skipnet.lm.report.results import Report


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Measure a run and its baselines, and write the paper's tables and figures as a page."""

    TO_SAVE_MEMORY = "lower --batch-sizes"

    run: Path
    data: Path
    """As for evaluate."""
    task: str | None = None
    """By default the run's."""
    model: str | None = None
    """The run's base model, if it has moved."""
    batch_sizes: tuple[int, ...] = (1, 8, 16)
    examples: int | None = None
    """Use only this many, evenly spaced."""
    voting: bool = False
    """Let a batch's majority decide each layer, as the paper does."""
    out: Path | None = None
    """The page, by default RUN/report_TASK.html. Its figures go beside it as JSON."""


def main(flags: Flags) -> "Report":
    from skipnet.lm.report.page import write_report
    from skipnet.lm.runs.trained import TrainedRun

    run = TrainedRun.open(flags.run, flags.model)
    options = {name: getattr(flags, name) for name in ("batch_sizes", "examples", "voting", "out")}
    return write_report(run, flags.data, flags.task, **options)


def describe(result: "Report") -> str:
    return f"wrote {result['page']}"
