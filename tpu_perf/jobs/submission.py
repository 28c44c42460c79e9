"""Ranks the test graphs into a Kaggle submission, and accounts for those it could not rank."""

from collections import Counter
from pathlib import Path

import numpy as np

from runkit.cli.console import progress_bar, say
from runkit.errors import UserError
from runkit.storage.outputs import output_path
from runkit.storage.paths import local_path
from tpu_perf.data.collection import COLLECTIONS, is_searched, kind_of
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.data.source import find_files
from tpu_perf.jobs.own_scores import ScoreSource, one_source
from tpu_perf.jobs.scoring import Ensemble, Ranker, Runs, load_rankers, trained_on
from tpu_perf.ranking import kaggle_csv
from tpu_perf.ranking.kaggle_csv import collection_of, sample_id
from tpu_perf.results import Submission

SAMPLE = "sample_submission.csv"


def submit(
    runs: Runs = (),
    data: str | Path | None = None,
    out: str | Path = "submission.csv",
    *,
    transfer: bool = False,
    sample: str | Path | None = None,
    scores: ScoreSource | None = None,
) -> Submission:
    """Write a Kaggle CSV, with a row for each test graph that has a run or scores.

    Args:
        runs: Those of one collection are ensembled.
        data: The folder of TPUGraphs files. By default they are downloaded.
        out: The CSV file.
        transfer: Score a layout collection that has no run with the other layout runs.
        sample: Kaggle's sample, whose IDs are checked off. By default, the one in `data`.
        scores: The user's own, in place of `runs`.

    Returns:
        The number of `rows`, and the `missing_collections` and `missing_ids` that have none.

    Raises:
        UserError: If no graph can be scored, or `out` holds something other than a submission.
    """
    data = data and local_path(data)
    sample = local_path(sample) if sample else _find_sample(data)
    out = output_path(out, "a submission", kaggle_csv.is_submission, inputs=[sample])
    own = one_source(runs, scores)
    rankers = [] if own else load_rankers(runs)
    expected = kaggle_csv.read_sample_ids(sample) if sample else []

    rankings: dict[str, np.ndarray] = {}
    missing: dict[str, str] = {}
    scored_by: dict[str, list[str]] = {}
    unscored, simulated = [], False
    for collection in COLLECTIONS:
        members = trained_on(rankers, collection) or _transfer_runs(rankers, collection) * transfer
        covered = collection in own.collections if own else bool(members)
        needed = covered or data is not None  # Never download a collection only to skip it.
        files = find_files(data, collection, ["test"], optional=["test"])[0] if needed else []
        if not covered:
            hint = " (--transfer would use another)" * bool(_transfer_runs(rankers, collection))
            missing[collection] = "no scores for it" if own else "no run for it" + hint
            unscored += [sample_id(collection, path.stem) for path in files]
            continue
        if not files:
            missing[collection] = "no test files"
            continue
        scored_by[collection] = [own.name] if own else [str(member.run.path) for member in members]
        if members and not trained_on(members, collection):
            say(f"note: {collection} is transferred from {', '.join(scored_by[collection])}")
        for path in progress_bar(files, desc=f"scoring {collection}"):
            graph, configs = read_npz(path, kind_of(collection))
            if own:
                found = own.of(collection, graph.name, len(configs.values))
            else:
                ensemble = Ensemble(members)
                found = ensemble.score(graph, configs.values, is_searched(collection))
                simulated |= ensemble.simulated
            rankings[sample_id(collection, graph.name)] = np.argsort(found, kind="stable")
            simulated |= graph.simulated
    if not rankings:
        covers = "these scores cover" if own else "these runs trained on"
        raise UserError(f"{data}: has no test files for the collections that {covers}")

    kaggle_csv.write_submission(out, rankings)
    written, wanted = set(map(str.lower, rankings)), {x.lower(): x for x in expected + unscored}
    missing_ids = [identifier for key, identifier in wanted.items() if key not in written]
    _say_what_is_missing(missing, missing_ids)
    return {
        "out": str(out),
        "rows": len(rankings),
        "scored_by": scored_by,
        "missing_collections": missing,
        "missing_ids": missing_ids,
        "simulated": simulated,
    }


def _transfer_runs(rankers: list[Ranker], collection: str) -> list[Ranker]:
    """Layout runs, and of those the ones whose candidates came from the same search, if any."""
    layout = [ranker for ranker in rankers if ranker.kind == kind_of(collection) == "layout"]
    search = collection.rpartition(":")[2]
    return [r for r in layout if any(c.endswith(search) for c in r.settings.collection)] or layout


def _find_sample(data: str | Path | None) -> Path | None:
    if data is None:
        return None
    folder = Path(data).resolve()
    while folder.name in ("npz", "npz_all") and not (folder / SAMPLE).is_file():
        folder = folder.parent
    return folder / SAMPLE if (folder / SAMPLE).is_file() else None


def _say_what_is_missing(collections: dict[str, str], identifiers: list[str]) -> None:
    for collection, cause in collections.items():
        say(f"no prediction for {collection}: {cause}")
    for collection, count in Counter(map(collection_of, identifiers)).items():
        first = next(key for key in identifiers if collection_of(key) == collection)
        say(f"no prediction for {count} IDs of {collection}, such as {first}")
    if identifiers:
        say("Kaggle needs a row for every ID; --json lists all that are missing")
