"""A run's report, as a page."""

from collections.abc import Sequence
from pathlib import Path

from runkit.errors import UserError
from runkit.storage.rundir import Record
from skipnet.lm.report.figures import draw_figures
from skipnet.lm.report.measuring import measure
from skipnet.lm.runs.trained import SHORTLIST, TrainedRun
from skipnet.pages import page_path, write_page


def write_report(
    run: TrainedRun,
    data: str | Path,
    task: str | None = None,
    *,
    batch_sizes: Sequence[int] = (1, 8, 16),
    examples: int | None = None,
    voting: bool = False,
    out: str | Path | None = None,
) -> Record:
    name = "".join(c if c.isalnum() else "_" for c in run.task(task).name)
    page = page_path(
        out or run.directory.path / f"report_{name}.html", inputs=[data], run_files=[SHORTLIST]
    )
    if not batch_sizes:
        raise UserError("give at least one batch size")
    report = measure(run, Path(data), task, batch_sizes, examples, voting)
    return write_page(page, "lm/report/page.html", report, draw_figures(report))
