"""A run applied to a file: its scores, or their agreement with people's."""

from pathlib import Path

import numpy as np

from runkit.errors import UserError
from runkit.storage.paths import local_path
from skipnet.essays.data.grades import as_written
from skipnet.essays.data.reading import read_essays
from skipnet.essays.results import Report, ScoredFile
from skipnet.essays.scorer import Scorer
from skipnet.essays.settings import EssayColumns, ScoredColumns
from skipnet.tables import column_key, csv_path, header_with, write_csv

RUN_FILES = ("report.html", "report.json")

_SCORED_COLUMNS = rb'"predicted_score"(,"predicted_[^"]*")*,"review_reason"(,"provisional_[^"]*")+'


def score_file(
    scorer: Scorer,
    data: str | Path,
    out: str | Path,
    columns: EssayColumns | None = None,
    prompt: str | None = None,
) -> ScoredFile:
    """Copy a table to a CSV file, with a score or a reason for human review on each row.

    Args:
        scorer: From `Scorer.load`.
        data: A table of essays.
        out: The CSV file. It may replace only one that this function wrote.
        columns: By default, those that training used or those with the usual names.
        prompt: The prompt of all the essays, in place of a column.

    Returns:
        The counts of rows and of flags.

    Raises:
        UserError: If the table cannot be read or has an unknown prompt, or `out` is taken.
    """
    data = local_path(data)
    path = csv_path(out, "score", _SCORED_COLUMNS, data)
    columns = columns or EssayColumns()
    table, essays, _ = read_essays(data, columns, scorer.columns)
    kinds = ["score", *(f"{name}_score" for name in scorer.columns.score_column[1:])]
    added = [*(f"predicted_{k}" for k in kinds), "review_reason"]
    added += [f"provisional_{kind}" for kind in kinds]
    header = header_with(table, added)
    scores = scorer.score_essays(scorer.with_prompts(essays, prompt), columns.score_range)

    def cells(provisional: np.ndarray, reason: str) -> list[str]:
        given = [
            "" if np.isnan(x) or reason == "empty" else _cell(as_written(x, grades))
            for x, grades in zip(provisional, scorer.grades, strict=True)
        ]
        return [*([""] * len(given) if reason else given), reason, *given]

    found = map(cells, scores.provisional, scores.reasons.tolist())
    rows = (own + new for own, new in zip(table.rows, found, strict=True))
    write_csv(path, [header, *rows])
    setting = scorer.setting
    return {"essays": len(essays), "review_reasons": scores.flags, "out": str(path), **setting}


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


def _cell(score: float | str) -> str:
    return score if isinstance(score, str) else f"{score:.10g}"
