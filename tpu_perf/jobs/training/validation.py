"""Scores the validation graphs of a run in progress. Repeated configs stay as separate rows."""

from collections.abc import Container, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from runkit.cli.console import progress_bar, say
from tpu_perf.data.builder import ConfigBlock
from tpu_perf.data.collection import has_damaged_labels
from tpu_perf.data.graph import target_seconds
from tpu_perf.data.prepared import PreparedGraph
from tpu_perf.jobs.report import GraphResult, ScoredRows, overall, report
from tpu_perf.jobs.scorer import Scorer, Scores
from tpu_perf.jobs.training.batches import encoders_of
from tpu_perf.model.grouped.encoder import GroupEncoder
from tpu_perf.model.grouped.table import CostTable, Trust
from tpu_perf.ranking.metrics import kaggle_score
from tpu_perf.results import Metrics, Report


class Validation:
    """Encodes the graphs once, to measure them under many weights."""

    def __init__(
        self, graphs: Sequence[PreparedGraph], scorer: Scorer, gives_seconds: bool
    ) -> None:
        self._scorer, self._gives_seconds = scorer, gives_seconds
        self._encoders = {graph: encoders_of(graph, scorer.network) for graph in graphs}
        self._reliable = with_reliable_labels(graphs)
        self._kaggle_scores: dict[tuple[PreparedGraph, int], float] = {}
        self._samples = {}
        for graph in self._reliable or graphs:
            sample = graph.block(0)
            scorings = [scorer.bind(encoder, sample.values) for encoder in self._encoders[graph]]
            self._samples[graph] = sample, scorings

    @property
    def programs(self) -> set[str]:
        """The fingerprints of those that may choose a group network's trust."""
        encoders = (self._encoders[graph][0] for graph in self._reliable)
        return {encoder.program for encoder in encoders if isinstance(encoder, GroupEncoder)}

    def score(self, metrics: Metrics) -> float | None:
        """Higher is better. None without reliable labels, so that the last weights are kept."""
        if not self._reliable:
            return None
        if self._gives_seconds:
            return -metrics["runtime_error"]
        taus = [metrics.get("kendall_tau"), metrics.get("graph_only_tau")]
        return sum(tau for tau in taus if tau is not None)

    def best_trust(self, params: Any, trusts: Sequence[float], trained_on: Container[str]) -> float:
        """By Kaggle's score. Tau-b would favour the prior for its ties, which Kaggle breaks."""
        totals = np.zeros(len(trusts))
        for graph in self._reliable if len(trusts) > 1 else ():
            encoder, (sample, _) = self._encoders[graph][0], self._samples[graph]
            if isinstance(encoder, GroupEncoder) and encoder.program not in trained_on:
                learned = self._scorer.learned(params, encoder)
                for index, trust in enumerate(trusts):
                    table = CostTable.of(encoder, *learned, trust)
                    # With no trust the costs are the prior's, in every validation.
                    if (key := (graph, hash(table.costs.tobytes()))) not in self._kaggle_scores:
                        by_row = table.scores(sample.values)[sample.config_of_row]
                        score = kaggle_score("layout", by_row, sample.runtimes)
                        self._kaggle_scores[key] = score or 0
                    totals[index] += self._kaggle_scores[key]
        return trusts[totals.argmax()]

    def on_sample(self, params: Any, trust: Trust) -> Metrics:
        """On one block of each graph."""
        results = []
        for graph, (sample, scorings) in self._samples.items():
            scored = sample, [scoring(params, trust) for scoring in scorings]
            results.append(result_of(graph, [scored], self._gives_seconds))
        return overall(results)

    def in_full(self, params: Any, trust: Trust) -> Report:
        """On every row of every graph."""
        results, score = [], partial(self._scorer.score, params, trust)
        for graph, encoders in progress_bar(self._encoders.items(), desc="validating"):
            blocks = map(graph.block, range(graph.entry.blocks))
            scored = ((block, [score(each, block.values) for each in encoders]) for block in blocks)
            results.append(result_of(graph, scored, self._gives_seconds))
        return report(results)


def with_reliable_labels(graphs: Sequence[PreparedGraph]) -> list[PreparedGraph]:
    damaged = [graph for graph in graphs if has_damaged_labels(graph.collection, graph.entry.name)]
    if names := ", ".join(sorted({graph.entry.name for graph in damaged})):
        say(f"known damaged labels, which will not choose the model: {names}")
    return [graph for graph in graphs if graph not in damaged]


def result_of(
    graph: PreparedGraph, scored: Iterable[tuple[ConfigBlock, list[Scores]]], gives_seconds: bool
) -> GraphResult:
    """Each block has its scores, and then any from the graph alone."""
    columns, configs_before = [], 0
    for block, scores in scored:
        rows = block.config_of_row
        by_row = np.column_stack(scores)[rows]
        columns.append((by_row, block.runtimes, block.normalizers, rows + configs_before))
        configs_before += len(block.values)
    by_row, runtimes, normalizers, configs = map(np.concatenate, zip(*columns, strict=True))
    own, *graph_only = by_row.T
    scored_rows = ScoredRows(own, target_seconds(runtimes, normalizers), configs, *graph_only)
    return GraphResult.of(graph.collection, graph.entry.name, scored_rows, gives_seconds)
