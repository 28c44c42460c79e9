"""The columns that `score` adds to a table."""

from pathlib import Path

import numpy as np

from runkit.errors import UserError
from skipnet.essays.data.grades import Grades, as_written
from skipnet.essays.data.reading import Essays
from skipnet.essays.heads.marking import Scores
from skipnet.essays.report.reasons import NONE, reasons_for
from skipnet.essays.scorer import Reading, Scorer
from skipnet.tables import Table
from skipnet.tables.new_columns import Cell

SCORED_COLUMNS = (
    rb'"predicted_score"(,"predicted_[^"]*")*,"review_reason"(,"provisional_[^"]*")+'
    rb'(,"((lowest|highest)_likely|rank_in|points_for|similar_essay)_[^"]*")*'
)
"""The end of the header of a CSV file that holds them."""

type Columns = dict[str, list[Cell]]


def score_columns(scorer: Scorer, reading: Reading, scores: Scores) -> Columns:
    """The scores, the flags, the intervals, and a rank where a prompt can only be ranked."""
    kinds = ["score", *(f"{name}_score" for name in scorer.columns.score_column[1:])]
    marks, empty = scores.marks, scores.reasons == "empty"

    def named(prefix: str, table: np.ndarray, hidden: np.ndarray) -> Columns:
        own = zip(kinds, np.where(hidden[:, None], np.nan, table).T, scorer.grades, strict=True)
        return {f"{prefix}_{kind}": _written(x, grades) for kind, x, grades in own}

    columns = named("predicted", marks.provisional, scores.reasons != "")
    columns["review_reason"] = scores.reasons.tolist()
    columns |= named("provisional", marks.provisional, empty)
    if any(marker.intervals for marker in reading.markers):
        # A flagged essay is unlike those that the intervals were calibrated on.
        unusual = ~np.isin(scores.reasons, ["", "uncertain"])
        columns |= named("lowest_likely", marks.low, unusual)
        columns |= named("highest_likely", marks.high, unusual)
    ranks = np.full(len(empty), np.nan)
    for marker in reading.markers:
        if marker.place is None:
            rows = np.flatnonzero((reading.prompts == marker.scale.prompt) & ~empty)
            negated = -marks.estimates[rows, 0]
            ranks[rows] = 1 + np.searchsorted(np.sort(negated), negated)
    return columns | ({} if np.isnan(ranks).all() else {"rank_in_this_file": _written(ranks)})


def named_essays(table: Table, marked: Essays, scored: Essays) -> tuple[np.ndarray, Essays]:
    """The marked essays on the prompts that are being scored, and their ids."""
    usable = np.isin(marked.prompts, scored.prompts) & ~np.isnan(marked.scores[:, 0])
    if not usable.any():
        raise UserError(f"{table.path}: has no marked essay on a prompt that is being scored")
    id_column = next(filter(table.has, ("id", "essay_id")), None)
    names = table.column(id_column) if id_column else [Path(x).name for x in table.wheres]
    return np.array(names, object)[usable], marked.take(usable)


def reason_columns(
    scorer: Scorer, reading: Reading, scores: Scores, ids: np.ndarray, marked: Essays
) -> Columns:
    """For the first score column, on each prompt that `marked` has essays of."""
    others = scorer.examples(marked)[0]
    points = np.full((3, len(reading.prompts)), np.nan)
    similar = np.full((2, len(reading.prompts)), None)
    for marker in reading.markers:
        rows = np.flatnonzero(
            (reading.prompts == marker.scale.prompt) & (scores.reasons != "empty")
        )
        theirs = np.flatnonzero(others.essays.prompts == marker.scale.prompt)
        if marker.scale.column == 0 and marker.place is not None and len(rows) and len(theirs):
            found = reasons_for(marker, reading.examples.take(rows), others.take(theirs))
            points[:, rows] = found[:3]
            similar[:, rows] = [np.where(x == NONE, None, ids[theirs][x]) for x in found[3:]]  # type: ignore[call-overload]
    parts = zip(("length", "mechanics", "content"), points.round(2) + 0, strict=True)
    columns: Columns = {f"points_for_{name}": _written(x) for name, x in parts}
    return columns | {
        "similar_essay_above": list(similar[0]),
        "similar_essay_below": list(similar[1]),
    }


def _written(scores: np.ndarray, grades: Grades = ()) -> list[Cell]:
    return [None if np.isnan(x) else as_written(x, grades) for x in scores.tolist()]
