"""Where a ranking of one graph goes wrong, and the groups of ops that account for it."""

from pathlib import Path

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy import optimize, stats

from runkit.errors import UserError
from runkit.storage.files import replacing
from runkit.storage.outputs import plot_path
from runkit.storage.paths import local_path
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.distinct import distinct, mean_by_id
from tpu_perf.jobs.own_scores import OwnScores, ScoreSource, one_source
from tpu_perf.jobs.report import GraphResult, ScoredRows
from tpu_perf.jobs.scoring import Ensemble, Runs
from tpu_perf.model.grouped.groups import Groups
from tpu_perf.results import Analysis, GroupError

CONFIGS_USED, PAIRS, CELLS = 20_000, 50_000, 10_000_000
GROUPS_FITTED, GROUPS_DRAWN = 100, 10


def analyse(
    file: str | Path,
    runs: Runs = (),
    *,
    scores: ScoreSource | None = None,
    picture: str | Path | None = None,
    graph_only: bool = False,
) -> Analysis:
    """Fit the chance that two configs are misordered as a sum over the groups that they differ in.

    Args:
        file: A labelled layout file.
        runs: One run, or several to ensemble.
        scores: The user's own, in place of `runs`.
        picture: Where to write a PNG of the result.
        graph_only: Do not use how often each option occurs in the file.

    Returns:
        The file's metrics, and `groups`, worst first. Their `share`s of the misordered pairs add
        up to 1 with `unexplained`. Each has the `layouts` of its worst option, and that option's
        `bias`: the share of its pairs in which it is wrongly called slower, less wrongly faster.

    Raises:
        UserError: If the file has no labels, or the runs or scores do not suit it.
    """
    file = local_path(file)
    plot = plot_path(picture, inputs=[file]) if picture else None
    own = one_source(runs, scores)
    graph, configs = read_npz(file, "layout", labelled=True)
    simulated = graph.simulated
    if own:
        predicted = own.of(_collection_in(own, file), graph.name, len(configs.values))
    else:
        ensemble = Ensemble.load(runs)
        if ensemble.kind != "layout":
            raise UserError(f"{file}: holds layout data, but the run is for tile data")
        predicted = ensemble.score(graph, configs.values, ensemble.allows_frequency(graph_only))
        simulated |= ensemble.simulated

    ids, examples = distinct(configs.values)
    scored = ScoredRows(predicted, configs.seconds, ids)
    used = np.random.default_rng(0).permutation(len(examples))[:CONFIGS_USED]
    merged = predicted[examples], mean_by_id(configs.seconds, ids)
    ranks = np.array([stats.rankdata(column[used]) / len(used) for column in merged])
    groups = _errors_by_group(Groups(graph), configs.values[examples[used]], ranks)
    result: Analysis = {
        **GraphResult.of("layout", "", scored, gives_seconds=False).metrics,
        "name": graph.name,
        "groups": groups,
        "unexplained": 1.0 - sum(group["share"] for group in groups),
        "simulated": simulated,
        "picture": str(plot) if plot else None,
    }
    if plot:
        with replacing(plot) as partial:
            _draw(result, ranks).savefig(partial, format="png", dpi=110)
    return result


def _collection_in(own: OwnScores, file: Path) -> str:
    """A name can be in two collections, and then the file's folders say which is meant."""
    found = [collection for collection in own.collections if own.has(collection, file.stem)]
    by_folder = [name for name in found if name.split(":") == list(file.resolve().parts[-5:-2])]
    if len(by_folder or found) != 1:
        raise UserError(f"{own.name}: needs scores for {file.stem} in exactly one collection")
    return (by_folder or found)[0]


def _errors_by_group(
    groups: Groups, configs: np.ndarray, ranks: Float[np.ndarray, "2 configs"]
) -> list[GroupError]:
    """`ranks` are the predicted and the measured."""
    count = min(PAIRS, CELLS // len(groups.sizes))
    pairs = np.random.default_rng(0).integers(len(configs), size=(2, count))
    predicted, measured = np.sign(ranks[:, pairs[0]] - ranks[:, pairs[1]])
    too_slow = (predicted - measured) / 2  # How the first of a pair was misjudged. A tie is half.
    errors = abs(too_slow)
    if not errors.any():
        return []
    first, second = (groups.starts + configs[:, groups.leaders])[pairs]
    differs = first != second
    candidates = np.argsort(-(errors - errors.mean()) @ differs)[:GROUPS_FITTED]
    rates = optimize.nnls(np.c_[differs[:, candidates], np.ones(count)], errors)[0][:-1]
    shares = rates * differs[:, candidates].mean(axis=0) / errors.mean()

    signed = groups.indicators(first) - groups.indicators(second)
    biases, appearances = too_slow @ signed, abs(signed).sum(axis=0)
    worst = np.lexsort([-abs(biases), groups.owners])[groups.starts]
    places, bias = worst - groups.starts, (biases / appearances.clip(1))[worst].tolist()
    return [
        {**groups.described(group, places[group]), "share": float(share), "bias": bias[group]}
        for share, group in sorted(zip(shares, candidates, strict=True), reverse=True)
        if share > 0 and appearances[worst[group]]
    ]


def _draw(result: Analysis, ranks: Float[np.ndarray, "2 configs"]) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(result["name"][:60] + " (simulated)" * result["simulated"], parse_math=False)
    scatter, bars = figure.subplots(1, 2)
    scatter.scatter(ranks[1], ranks[0], s=3, alpha=0.3)
    scatter.set(xlabel="measured rank (0 is fastest)", ylabel="predicted rank")
    worst = result["groups"][:GROUPS_DRAWN][::-1]
    bars.barh([group["name"] for group in worst], [100 * group["share"] for group in worst])
    bars.set(xlabel="% of the misordered pairs")
    return figure
