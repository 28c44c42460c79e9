"""A report as one HTML page, with its figures beside it as JSON."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2

from runkit.errors import UserError
from runkit.files import replacing, write_json
from runkit.rundir import Record
from skipnet.lm.report.figures import draw_figures
from skipnet.lm.report.measuring import measure
from skipnet.lm.trained import TrainedRun


def write_report(
    run: TrainedRun,
    data: str | Path,
    task: str | None = None,
    *,
    batch_sizes: Sequence[int] = (1, 8, 16),
    examples: int | None = None,
    out: str | Path | None = None,
) -> Record:
    name = "".join(c if c.isalnum() else "_" for c in run.task(task).name)
    page = Path(out or run.directory.path / f"report_{name}.html")
    if page.suffix.lower() != ".html" or not batch_sizes:
        raise UserError("give an --out that ends in .html, and at least one batch size")
    report = measure(run, Path(data), task, batch_sizes, examples)
    write_json(page.with_suffix(".json"), report)
    with replacing(page) as partial:
        partial.write_text(render(report), encoding="utf-8")
    return report | {"page": str(page)}


def render(report: Record) -> str:
    picture = io.BytesIO()
    draw_figures(report).savefig(picture, format="png", dpi=110)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    figures = base64.b64encode(picture.getvalue()).decode()
    return environment.get_template("page.html").render(figures=figures, **report)
