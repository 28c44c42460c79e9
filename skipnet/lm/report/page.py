"""A run's report, as a page."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from runkit.errors import UserError
from skipnet.lm.report.figures import draw_figures
from skipnet.lm.report.measuring import measure
from skipnet.lm.report.results import Report
from skipnet.lm.runs.evaluation import read_eval_set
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
) -> Report:
    """Measure a run beside its baselines, and write an HTML page with a JSON file beside it.

    Args:
        run: Its `pruned` or `joint` stage must have finished.
        data, task, examples, voting: As for `evaluate`.
        batch_sizes: At which to measure each setting.
        out: The page, by default RUN/report_TASK.html.

    Returns:
        The measurements, and the page's path as `page`.

    Raises:
        UserError: If the run is unfinished, or `out` is a file other than an earlier report.
    """
    name = "".join(c if c.isalnum() else "_" for c in run.task(task).name)
    page = page_path(
        out or run.directory.path / f"report_{name}.html", inputs=[data], run_files=[SHORTLIST]
    )
    if not batch_sizes:
        raise UserError("give at least one batch size")
    run.tuned("joint" if run.finished("joint") else "pruned")  # Fails before anything is measured.
    eval_set = read_eval_set(run.model("dense"), data, task, run, examples, voting)
    report = measure(run, eval_set, batch_sizes)
    return cast(Report, write_page(page, "lm/report/page.html", dict(report), draw_figures(report)))
