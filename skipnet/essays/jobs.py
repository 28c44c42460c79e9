"""A run applied to a file: its scores, or their agreement with people's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runkit.errors import UserError
from runkit.storage.paths import local_path
from skipnet.essays.data.reading import read_essays
from skipnet.essays.report.columns import (
    SCORED_COLUMNS,
    named_essays,
    reason_columns,
    score_columns,
)
from skipnet.essays.results import Report, ScoredFile
from skipnet.essays.scorer import Scorer
from skipnet.essays.settings import EssayColumns, ScoredColumns
from skipnet.tables import column_key, csv_path, header_with, write_csv
from skipnet.tables.new_columns import Cell, workbook_path, write_workbook

RUN_FILES = ("report.html", "report.json")


def score_file(
    scorer: Scorer,
    data: str | Path,
    out: str | Path,
    columns: EssayColumns | None = None,
    prompt: str | None = None,
    *,
    review: float = 0,
    reasons_from: str | Path | None = None,
) -> ScoredFile:
    """Copy a table, with a score or a reason for human review on each row.

    Args:
        scorer: From `Scorer.load`.
        data: A table of essays.
        out: A .csv or .xlsx file. It may replace only one that this function wrote.
        columns: By default, those that training used or those with the usual names.
        prompt: The prompt of all the essays, in place of a column.
        review: Also flag the least certain essays, until this share of them is flagged.
        reasons_from: A table of marked essays, beside which each score is explained.

    Returns:
        The counts of rows and of flags, and the run's verdict.

    Raises:
        UserError: If a table cannot be read or has an unknown prompt, or `out` is taken.
    """
    data, suffix = local_path(data), Path(out).suffix.lower()
    if suffix not in (".csv", ".xlsx"):
        raise UserError(f"{out}: give an --out that ends in .csv or .xlsx")
    if not 0 <= review <= 1:
        raise UserError(f"--review is {review:g}; give a share from 0 to 1, such as 0.2")
    if review and not scorer.intervals:
        raise UserError("this run is from a release with no intervals; train again for --review")
    if reasons_from and scorer.backbone.settings.method == "paper":
        raise UserError("a run of --method paper gives no reasons; leave out --reasons-from")
    inputs = [local_path(path) for path in (data, reasons_from, scorer.anchor_file) if path]
    if suffix == ".csv":
        path = csv_path(out, "score", SCORED_COLUMNS, *inputs)
    else:
        path = workbook_path(out, "score", *inputs)
    columns = columns or EssayColumns()
    table, essays, _ = read_essays(data, columns, scorer.columns)
    header_with(table, ["predicted_score", "review_reason"])  # Refuses before the slow part.
    essays = scorer.with_prompts(essays, prompt)
    marked = reasons_from and named_essays(
        *scorer.read_marked(reasons_from, columns, prompt), essays
    )
    reading = scorer.read(essays, columns.score_range)
    scores = reading.scores().reviewing(review)
    added = score_columns(scorer, reading, scores)
    if marked:
        added |= reason_columns(scorer, reading, scores, *marked)
    header, rows = header_with(table, list(added)), list(zip(*added.values(), strict=True))
    if suffix == ".csv":
        joined = (own + _as_text(new) for own, new in zip(table.rows, rows, strict=True))
        write_csv(path, [header, *joined])
    else:
        write_workbook(path, table, list(added), rows)
    scorer.warn()
    counts = {"essays": len(essays), "review_reasons": scores.flags}
    return {**counts, "out": str(path), "verdict": scorer.verdict, **scorer.setting}  # type: ignore[typeddict-item]


def evaluate(
    scorer: Scorer,
    data: str | Path,
    out: str | Path | None = None,
    columns: ScoredColumns | None = None,
    prompt: str | None = None,
    include_seen: bool = False,
) -> Report:
    """Measure how well a scorer agrees with the human scores in a table.

    Args:
        scorer: From `Scorer.load`.
        data: A table of scored essays.
        out: An HTML page to write, with the report beside it as JSON.
        columns: By default, those that training used or those with the usual names.
        prompt: The prompt of all the essays, in place of a column.
        include_seen: Whether to count the essays that the run was trained on.

    Returns:
        The report, whose headline is `qwk`.

    Raises:
        UserError: If the table cannot be read or has no essay to compare, or `out` is taken.
    """
    # Imported late, so that scoring does not wait for Matplotlib.
    from skipnet.essays.report.measuring import measure
    from skipnet.essays.report.page import write_report
    from skipnet.pages import page_path

    data, columns = local_path(data), columns or ScoredColumns()
    page = page_path(out, inputs=[data], run_files=RUN_FILES) if out else None
    if columns.grades and tuple(columns.grades) not in scorer.grades:
        raise UserError("the run was trained on other grades; leave out --grades")
    _, essays, columns = read_essays(data, columns, scorer.columns, scorer.grades)
    trained = [column_key(name) for name in scorer.columns.score_column]
    for place, name in enumerate(map(column_key, columns.score_column)):
        if place >= len(trained) or (name in trained and name != trained[place]):
            raise UserError(
                f"the run scores {', '.join(trained)}; give --score-column in that order"
            )
    unscored = np.isnan(essays.scores).all(1)
    seen = np.isin(essays.digests(), scorer.arrays["seen"]) & ~unscored
    dropped = {"have no score": unscored, "were used in training": seen & (not include_seen)}
    if not len(kept := np.flatnonzero(~np.any(list(dropped.values()), axis=0))):
        raise UserError(
            f"{data}: has no scored essay that the run has not seen; see --include-seen"
        )
    left_out = essays.left_out(dropped)
    essays = scorer.with_prompts(essays.take(kept), prompt)
    report = measure(scorer, essays, columns, left_out)
    report["seen_in_training"] = int(seen[kept].sum())
    return write_report(report, page) if page else report


def _as_text(cells: Sequence[Cell]) -> list[str]:
    return [f"{x:.10g}" if isinstance(x, float) else x or "" for x in cells]
