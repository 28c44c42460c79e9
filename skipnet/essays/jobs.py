"""A run applied to a file: its scores, or their agreement with people's."""

from collections import Counter
from pathlib import Path

import numpy as np

from runkit.errors import UserError
from runkit.storage.files import local_path
from runkit.storage.outputs import output_path
from runkit.storage.rundir import Record
from skipnet.essays.data.grades import as_written
from skipnet.essays.data.reading import Essays, read_essays
from skipnet.essays.data.writing import is_scored_table, write_csv
from skipnet.essays.scorer import Scorer
from skipnet.essays.settings import EssayColumns, ScoredColumns
from skipnet.tables import column_key

RUN_FILES = ("report.html", "report.json")


def score_file(
    scorer: Scorer,
    data: str | Path,
    out: str | Path,
    columns: EssayColumns | None = None,
    prompt: str | None = None,
) -> Record:
    """Writes the file's rows and columns, and then the scores. `prompt` is for all its essays."""
    data, out = (local_path(path).expanduser() for path in (data, out))
    if out.suffix.lower() != ".csv":
        raise UserError(f"{out}: give an --out that ends in .csv")
    output_path(out, "a table that score wrote", is_scored_table, inputs=[data])
    columns = columns or EssayColumns()
    table, essays, _ = read_essays(data, columns, scorer.columns)
    kinds = ["score", *(f"{name}_score" for name in scorer.columns.score_column[1:])]
    added = [*(f"predicted_{k}" for k in kinds), "review_reason"]
    added += [f"provisional_{kind}" for kind in kinds]
    if clash := next(filter(table.has, added), None):
        raise UserError(f"{data}: has a column {clash} already; rename or remove it")
    scores = scorer.score_essays(_placed(scorer, essays, prompt), columns.score_range)

    def cells(provisional: np.ndarray, reason: str) -> list[str]:
        given = [
            "" if np.isnan(x) or reason == "empty" else _cell(as_written(x, grades))
            for x, grades in zip(provisional, scorer.grades, strict=True)
        ]
        return [*([""] * len(given) if reason else given), reason, *given]

    found = map(cells, scores.provisional, scores.reasons.tolist())
    rows = (own + new for own, new in zip(table.rows, found, strict=True))
    write_csv(out, [table.names + added, *rows])
    reasons = Counter(filter(None, scores.reasons.tolist()))
    return {
        "essays": len(essays),
        "review_reasons": dict(reasons),
        "out": str(out),
    } | scorer.setting


def evaluate(
    scorer: Scorer,
    data: str | Path,
    out: str | Path | None = None,
    columns: ScoredColumns | None = None,
    prompt: str | None = None,
    include_seen: bool = False,
) -> Record:
    """With `out`, also writes the page there, and the JSON beside it."""
    # Imported late, so that scoring does not wait for Matplotlib.
    from skipnet.essays.report.measuring import measure
    from skipnet.essays.report.page import write_report
    from skipnet.pages import page_path

    data, columns = local_path(data).expanduser(), columns or ScoredColumns()
    page = None
    if out:
        page = page_path(local_path(out).expanduser(), inputs=[data], run_files=RUN_FILES)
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
    report = measure(scorer, _placed(scorer, essays.take(kept), prompt), columns, left_out)
    report["seen_in_training"] = int(seen[kept].sum())
    return write_report(report, page) if page else report


def _cell(score: float | str) -> str:
    return score if isinstance(score, str) else f"{score:.10g}"


def _placed(scorer: Scorer, essays: Essays, prompt: str | None) -> Essays:
    return scorer.placed(essays) if prompt is None else essays.under(prompt)
