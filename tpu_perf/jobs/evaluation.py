"""Measures trained runs on a labelled split."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runkit.console import progress_bar
from runkit.errors import UserError
from runkit.files import within_limit
from tpu_perf.data.collection import Split, kind_of
from tpu_perf.data.folds import program_of
from tpu_perf.data.npz import read_npz
from tpu_perf.data.source import find_files
from tpu_perf.distinct import distinct
from tpu_perf.jobs.report import GraphResult, ScoredRows, report
from tpu_perf.jobs.scoring import Ensemble, Ranker, Runs, trained_on


def evaluate(
    runs: Runs,
    data: str | Path | None = None,
    split: Split = "valid",
    collections: Sequence[str] = (),
    rows: str | Path | None = None,
) -> dict[str, Any]:
    """Metrics on the raw rows of `split`, by default of the collections that the runs trained on.

    A cross-validation fold scores only the train and valid programs that it held out. `rows` is a
    JSON file that lists, for each graph's name, the row numbers to score.
    """
    ensemble = Ensemble.load(runs)
    own = sorted({name for member in ensemble.members for name in member.settings.collection})
    chosen_rows = _read_rows(Path(rows)) if rows else None
    results, simulated = [], ensemble.simulated
    for collection in collections or own:
        (files,) = find_files(data, collection, [split])
        if kind_of(collection) != ensemble.kind:
            raise UserError(
                f"{files[0]}: {collection} data, but the run is for {ensemble.kind} data"
            )
        members = trained_on(ensemble.members, collection) or ensemble.members
        for path in progress_bar(files, desc=f"evaluating {collection}"):
            program = program_of(collection, path.stem)
            fair = [member for member in members if split == "test" or _may_score(member, program)]
            if not fair:
                continue
            graph, configs = read_npz(path, ensemble.kind, labelled=True)
            if chosen_rows is not None:
                configs = configs.take(_rows_of(path, chosen_rows, len(configs.values)))
            scores = Ensemble(fair).score(graph, configs.values)
            scored = ScoredRows(scores, configs.seconds, distinct(configs.values).ids)
            results.append(GraphResult.of(collection, graph.name, scored, ensemble.gives_seconds))
            simulated |= graph.simulated
    if not results:
        raise UserError(f"{ensemble.members[0].run.path}: this fold held out no program of {split}")
    return report(results) | {"split": split, "simulated": simulated}


def _may_score(ranker: Ranker, program: str) -> bool:
    held_out = ranker.run.description["held_out"]
    return held_out is None or program in held_out


def _read_rows(path: Path) -> dict[str, np.ndarray]:
    try:
        lists = json.loads(within_limit(path).read_bytes())
        return {name: np.array(rows).astype(int, casting="safe") for name, rows in lists.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: not a JSON object of lists of row numbers ({error})") from None


def _rows_of(path: Path, chosen: dict[str, np.ndarray], count: int) -> np.ndarray:
    rows = chosen.get(path.stem)
    if rows is None or rows.ndim != 1 or rows.min() < 0 or rows.max() >= count:
        raise UserError(f"{path}: --rows must list row numbers below {count} for '{path.stem}'")
    return rows
