"""Scores the validation graphs of a run in progress. Repeated configs stay as separate rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from runkit.console import progress_bar
from tpu_perf.data.builder import Block
from tpu_perf.data.graph import target_seconds
from tpu_perf.data.prepared import PreparedGraph
from tpu_perf.jobs.report import GraphResult, ScoredRows, overall, report
from tpu_perf.jobs.scoring import Scorer
from tpu_perf.ranking.metrics import Metrics


class Validation:
    def __init__(
        self, graphs: Sequence[PreparedGraph], scorer: Scorer, gives_seconds: bool
    ) -> None:
        self._graphs, self._scorer, self._gives_seconds = graphs, scorer, gives_seconds
        self._encoders = [scorer.network.encoder(graph.graph()) for graph in graphs]
        self._samples = [graph.block(0) for graph in graphs]
        self._numbered = [
            list(scorer.blocks(encoder, sample.values))
            for encoder, sample in zip(self._encoders, self._samples, strict=True)
        ]

    def on_sample(self, params: Any) -> Metrics:
        """On one block of each graph, which is numbered only once."""
        results = []
        for graph, sample, blocks in zip(self._graphs, self._samples, self._numbered, strict=True):
            results.append(
                self._result(graph, [(sample, self._scorer.score_blocks(params, blocks))])
            )
        return overall(results)

    def in_full(self, params: Any) -> dict[str, Any]:
        results = []
        graphs = progress_bar(self._graphs, desc="validating")
        for graph, encoder in zip(graphs, self._encoders, strict=True):
            scored = (
                (
                    block,
                    self._scorer.score_blocks(params, self._scorer.blocks(encoder, block.values)),
                )
                for block in map(graph.block, range(graph.entry.blocks))
            )
            results.append(self._result(graph, scored))
        return report(results)

    def _result(
        self, graph: PreparedGraph, scored: Iterable[tuple[Block, np.ndarray]]
    ) -> GraphResult:
        columns, configs_before = [], 0
        for block, scores in scored:
            rows = block.config_of_row
            columns.append((scores[rows], block.runtimes, block.normalizers, rows + configs_before))
            configs_before += len(scores)
        scores, runtimes, normalizers, configs = map(np.concatenate, zip(*columns, strict=True))
        scored_rows = ScoredRows(scores, target_seconds(runtimes, normalizers), configs)
        return GraphResult.of(graph.collection, graph.entry.name, scored_rows, self._gives_seconds)
