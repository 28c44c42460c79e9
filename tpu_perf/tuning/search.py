"""The best layout under a model, among all that combine the layouts seen for each node."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from runkit.errors import UserError
from runkit.rundir import Record
from tpu_perf.data.graph import Graph, Kind
from tpu_perf.data.npz import read_npz
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.model.cost_graph import NO_OP
from tpu_perf.model.layout import LayoutEncoder
from tpu_perf.model.states import expand
from tpu_perf.tuning.candidates import layouts_of
from tpu_perf.tuning.elimination import Factor, minimise

SECONDS = 10
ENUMERATED = 1 << 14


def search(run: str | Path, file: str | Path, seconds: float = SECONDS) -> Record:
    """`config` has a row of 18 for each of `nodes`. `exact` says that none is better."""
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


def load_for_tuning(run: str | Path, kind: Kind) -> Ranker:
    ranker = Ranker.load(run)
    if ranker.kind != kind:
        raise UserError(f"{run}: is a {ranker.kind} run; give a {kind} run")
    if ranker.settings.model.candidate_frequency:
        raise UserError(
            f"{run}: was trained with --candidate-frequency, which says nothing of a config that "
            "no file lists; give a run without it"
        )
    return ranker


def best_choice(
    ranker: Ranker, graph: Graph, start: np.ndarray, seconds: float = SECONDS
) -> tuple[np.ndarray, bool]:
    """No worse than `start`; and whether it is known to be the best."""
    assert graph.options is not None
    settings, sizes = ranker.settings.model, graph.options.sizes
    if settings.hops == 0 and settings.readout == "sum":
        return minimise(_factors(ranker, graph), sizes, start, seconds)
    if math.prod(sizes.tolist()) <= ENUMERATED:
        every = np.column_stack(_digits(sizes)).astype(np.uint8)
        return every[ranker.score(graph, every).argmin()], True
    return _climbed(ranker, graph, start, seconds), False


def _digits(sizes: np.ndarray) -> list[np.ndarray]:
    places = np.cumprod(sizes) // sizes
    return [np.arange(sizes.prod()) // p % size for p, size in zip(places, sizes, strict=True)]


def _factors(ranker: Ranker, graph: Graph) -> Iterator[Factor]:
    """With no hops, a config's cost is a sum of tables over one op or two."""
    encoder = LayoutEncoder(graph, ranker.settings.model)
    block, _ = encoder.block(np.zeros((1, len(graph.options.nodes)), np.uint8), 1)  # type: ignore[union-attr]
    costs = ranker.state_costs(block)
    for (first, second), states in encoder.cost_graph.tables():
        table = costs[states]
        if second == NO_OP:
            continue
        if first in (NO_OP, second):
            yield (second,), table[0] if first == NO_OP else table.diagonal()
        else:
            yield ((first, second), table) if first < second else ((second, first), table.T)


def _climbed(ranker: Ranker, graph: Graph, best: np.ndarray, seconds: float) -> np.ndarray:
    """Where costs interact: try changing single nodes, and take as many of the gains as help."""
    assert graph.options is not None
    deadline, rng = time.perf_counter() + seconds, np.random.default_rng(0)
    nodes, options = expand(graph.options.sizes)
    encoder, idle = ranker.scorer.network.encoder(graph), 0

    def scores(configs: np.ndarray) -> np.ndarray:
        return ranker.scorer.score_blocks(ranker.params, ranker.scorer.blocks(encoder, configs))

    while idle < len(nodes) and time.perf_counter() < deadline:
        moves = rng.permutation(len(nodes))[:255]
        tried = np.tile(best, (len(moves) + 1, 1))
        tried[1 + np.arange(len(moves)), nodes[moves]] = options[moves]
        now, *moved = scores(tried)
        gains = moves[np.argsort(moved)][: np.sum(np.array(moved) < now)]
        stacked = np.tile(best, (len(gains) + 1, 1))
        for row, move in enumerate(gains, 1):
            stacked[row:, nodes[move]] = options[move]
        taken = scores(stacked).argmin()
        best, idle = stacked[taken], 0 if taken else idle + len(moves)
    return best
