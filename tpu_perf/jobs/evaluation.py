"""Measures trained runs, or the user's own scores, on a labelled split."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runkit.cli.console import progress_bar, say
from runkit.errors import UserError
from runkit.storage.files import within_limit
from runkit.storage.paths import local_path
from tpu_perf.data.collection import COLLECTIONS, Split, is_searched, kind_of, slug
from tpu_perf.data.folds import program_of
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.data.source import find_files
from tpu_perf.distinct import distinct
from tpu_perf.jobs.own_scores import ScoreSource, one_source
from tpu_perf.jobs.report import GraphResult, ScoredRows, report
from tpu_perf.jobs.scoring import Ensemble, Runs, trained_on
from tpu_perf.results import Evaluation

type RowLists = dict[str, np.ndarray]


def evaluate(
    runs: Runs = (),
    data: str | Path | None = None,
    split: Split = "valid",
    collections: Sequence[str] = (),
    rows: str | Path | None = None,
    *,
    scores: ScoreSource | None = None,
) -> Evaluation:
    """Measure how well runs, or the user's own scores, rank the rows of a split's files.

    Args:
        runs: One run, or several to ensemble. A fold scores only the train and valid programs
            that it held out.
        data: The folder of TPUGraphs files. By default they are downloaded.
        split: It must have labels.
        collections: By default, those that the runs trained on, or that `scores` covers.
        rows: A JSON file that lists the row numbers to score for each graph of one collection, or
            a folder of such files with names like xla_default.json.
        scores: The user's own, in place of `runs`.

    Returns:
        The overall metrics, and those of the `collections` and of the `graphs`.

    Raises:
        UserError: If the split is missing, has no labels, or does not suit the runs or scores.
    """
    own, data = one_source(runs, scores), data and local_path(data)
    ensemble = None if own else Ensemble.load(runs)
    collections = collections or (own or ensemble).collections  # type: ignore[union-attr]
    chosen = _rows_by_collection(local_path(rows), collections) if rows else {}
    results, paths, simulated = [], [], bool(ensemble and ensemble.simulated)
    for collection in chosen or dict.fromkeys(collections):
        (files,) = find_files(data, collection, [split])
        if ensemble and kind_of(collection) != ensemble.kind:
            raise UserError(
                f"{files[0]}: {collection} data, but the run is for {ensemble.kind} data"
            )
        for path in progress_bar(files, desc=f"evaluating {collection}"):
            eligible = _eligible(ensemble, collection, split, path) if ensemble else None
            if not (eligible or own):
                continue
            graph, configs = read_npz(path, kind_of(collection), labelled=True)
            count = len(configs.values)
            taken = _rows_of(path, chosen[collection], count) if chosen else np.arange(count)
            configs = configs.take(taken)
            if own:
                modes = [own.of(collection, graph.name, count)[taken]]
            elif eligible:
                modes = eligible.score_both_ways(graph, configs.values, is_searched(collection))
            scored = ScoredRows(modes[0], configs.seconds, distinct(configs.values).ids, *modes[1:])
            gives_seconds = bool(ensemble and ensemble.gives_seconds)
            results.append(GraphResult.of(collection, graph.name, scored, gives_seconds))
            paths.append(path)
            simulated |= graph.simulated
    if ensemble and not results:
        raise UserError(f"{ensemble.members[0].run.path}: this fold held out no program of {split}")
    metrics = report(results)
    for entry, path in zip(metrics["graphs"], paths, strict=True):
        entry["file"] = str(path)
    return {**metrics, "split": split, "simulated": simulated}


def _eligible(ensemble: Ensemble, collection: str, split: Split, path: Path) -> Ensemble | None:
    """Leaves out the folds that trained on this file's program."""
    members = [
        member
        for member in trained_on(ensemble.members, collection) or ensemble.members
        if (held_out := member.run.description["held_out"]) is None
        or split == "test"
        or program_of(collection, path.stem) in held_out
    ]
    return Ensemble(members) if members else None


def _rows_by_collection(path: Path, collections: Sequence[str]) -> dict[str, RowLists]:
    """Collections share their graphs' names but not their rows, so a file serves only one."""

    def file_name(collection: str) -> str:
        return f"{slug(collection).removeprefix('layout_')}.json"

    if path.is_dir():
        return {collection: _read_rows(path / file_name(collection)) for collection in collections}
    named = [name for name in COLLECTIONS if path.name.lower().endswith(file_name(name))]
    meant = [name for name in collections if name in (named or collections)]
    if len(meant) != 1:
        raise UserError(
            f"{path}: lists the rows of {named[0] if named else 'one collection'}, and this would "
            f"score {', '.join(collections)}; choose with --collection, or give a folder of files"
        )
    if len(collections) > 1:
        say(f"scoring only {meant[0]}, whose rows {path} lists")
    return {meant[0]: _read_rows(path)}


def _read_rows(path: Path) -> RowLists:
    try:
        lists = json.loads(within_limit(path).read_bytes())
        return {name: np.array(rows).astype(int, casting="safe") for name, rows in lists.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: not a JSON object of lists of row numbers ({error})") from None


def _rows_of(path: Path, chosen: RowLists, count: int) -> np.ndarray:
    rows = chosen.get(path.stem)
    if rows is None or rows.ndim != 1 or rows.min() < 0 or rows.max() >= count:
        raise UserError(f"{path}: --rows must list row numbers below {count} for '{path.stem}'")
    return rows
