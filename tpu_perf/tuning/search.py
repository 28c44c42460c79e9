"""The best layout under a model, among all that combine the layouts seen for each group."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from runkit.errors import UserError
from tpu_perf.data.graph import Graph, Kind
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.model.grouped.groups import Groups
from tpu_perf.model.states import expand
from tpu_perf.tuning.measuring.candidates import layouts_of
from tpu_perf.tuning.measuring.spaces import LayoutSpace
from tpu_perf.tuning.results import SearchResult


def search(run: str | Path, file: str | Path, seconds: float = 10) -> SearchResult:
    """Find the layout config that a run scores best from the graph alone, listed or not.

    Args:
        run: A layout run.
        file: A layout file, which gives the graph and each op's options.
        seconds: The time limit of hill climbing, which only a per-node network needs.

    Returns:
        `config` has a row of 18 for each of `nodes`. `exact` says that none scores better.

    Raises:
        UserError: If the run is for tiles, or its network needs candidate frequencies.
    """
    ranker = load_for_tuning(run, "layout")
    graph, configs = read_npz(file, "layout")
    assert graph.options is not None
    listed = ranker.score(graph, configs.values)
    start = configs.values[listed.argmin()]
    best, exact = best_choice(ranker, graph, start, seconds)
    # Scored together, since the sum's rounding depends on the block.
    before, after = ranker.score(graph, np.stack([start, best]))
    best = best if after < before else start
    return {
        "config": layouts_of(graph.options, best).tolist(),
        "nodes": graph.options.nodes.tolist(),
        "score": float(listed.min() + min(after - before, 0)),
        "best_listed_score": float(listed.min()),
        "best_listed_row": int(listed.argmin()),
        "nodes_changed": int((best != start).sum()),
        "exact": exact,
        "simulated": ranker.run.description["simulated"] or graph.simulated,
    }


def apply_layouts(found: SearchResult, function: Callable, *arguments: Any) -> Callable:
    """Constrain a function to the layouts that `search` found. Nothing is timed.

    Args:
        found: From `search`, on a file of `featurize(function, *arguments)`.
        function: The function that was featurised.
        *arguments: The same examples. On other shapes, the result keeps XLA's layouts.

    Raises:
        UserError: If `found` is for another program.
    """
    space = LayoutSpace(function, arguments)
    options, choice = space.options, []
    if found["nodes"] == options.nodes.tolist():
        tables = np.split(options.layouts, options.starts[1:])
        for table, row in zip(tables, found["config"], strict=True):
            choice += np.flatnonzero((table == row).all(1)).tolist()
    if len(choice) != len(options.nodes):
        raise UserError("these layouts are for another program; featurize this one, and search")
    return space.compiled(np.array(choice))


def load_for_tuning(run: str | Path, kind: Kind) -> Ranker:
    """A run of that kind which can score configs that no file lists."""
    ranker = Ranker.load(run)
    if ranker.kind != kind:
        raise UserError(f"{run}: is a {ranker.kind} run; give a {kind} run")
    if ranker.needs_frequency:
        raise UserError(
            f"{run}: its network needs --candidate-frequency, which says nothing of a config that "
            "no file lists; give a run with the group network"
        )
    return ranker


def best_choice(
    ranker: Ranker, graph: Graph, start: np.ndarray, seconds: float
) -> tuple[np.ndarray, bool]:
    """No worse than `start`, with tied ops kept together; and whether it is surely the best."""
    groups = Groups(graph)
    chosen = start[groups.leaders]
    if not ranker.is_grouped:
        return _hill_climb(ranker, groups, chosen, seconds)[groups.of_op], False
    costs = ranker.table(graph).costs
    cheapest = np.lexsort([costs, groups.owners])[groups.starts] - groups.starts
    best = np.where(costs[groups.starts + chosen] > 0, cheapest, chosen)
    return best[groups.of_op].astype(start.dtype), True


def _hill_climb(ranker: Ranker, groups: Groups, best: np.ndarray, seconds: float) -> np.ndarray:
    """Where costs interact: try changing single groups, and take as many of the gains as help."""
    deadline, rng = time.perf_counter() + seconds, np.random.default_rng(0)
    owners, options = expand(groups.sizes)
    encoder, idle = ranker.scorer.network.encoder(groups.graph), 0

    def scores(choices: np.ndarray) -> np.ndarray:
        return ranker.scorer.score(ranker.params, ranker.trust, encoder, choices[:, groups.of_op])

    while idle < len(owners) and time.perf_counter() < deadline:
        moves = rng.permutation(len(owners))[:255]
        tried = np.tile(best, (len(moves) + 1, 1))
        tried[1 + np.arange(len(moves)), owners[moves]] = options[moves]
        now, *moved = scores(tried)
        gains = moves[np.argsort(moved)][: np.sum(np.array(moved) < now)]
        stacked = np.tile(best, (len(gains) + 1, 1))
        for row, move in enumerate(gains, 1):
            stacked[row:, owners[move]] = options[move]
        taken = scores(stacked).argmin()
        best, idle = stacked[taken], 0 if taken else idle + len(moves)
    return best
