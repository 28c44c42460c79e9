"""python -m skipnet vision report"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import Options
from runkit.cli.console import table
from skipnet.vision.inference.results import Report

_SHOWN = ("top1", "top5", "megabytes", "milliseconds", "images_per_second", "memory_megabytes")


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Set runs beside the first one's dense model, as a page with the paper's table and a plot."""

    run: tuple[Path, ...]
    data: str
    """As for evaluate."""
    out: Path | None = None
    """The page, by default report.html in the first run. Its figures go beside it as JSON."""


def main(flags: Flags) -> Report:
    from skipnet.vision.report.page import write_report

    return write_report(flags.run, flags.data, flags.out)


def describe(result: Report) -> str:
    rows = {row["name"]: {key: row.get(key) for key in _SHOWN} for row in result["rows"]}
    return f"{table(rows)}\nwrote {result['page']}"
