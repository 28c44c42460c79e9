"""Metrics per graph, per collection and overall."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpu_perf.data.collection import kind_of
from tpu_perf.distinct import mean_by_id
from tpu_perf.ranking.metrics import Values, graph_metrics, kendall_tau, mean_metrics
from tpu_perf.results import GraphMetrics, Metrics, Report


class ScoredRows(NamedTuple):
    scores: Values
    seconds: Values
    configs: np.ndarray
    """Rows that repeat a config share a number."""
    graph_only: Values | None = None
    """Where `scores` used frequencies, the scores without them."""

    def distinct_tau(self, scores: Values, raw_tau: float | None) -> float | None:
        """Tau after merging the repeats of each config. Without repeats, it is `raw_tau`."""
        if self.configs.max() + 1 == len(scores):
            return raw_tau
        # A mean of equal scores can round, which would break their ties with other configs.
        by_config = np.empty(self.configs.max() + 1)
        by_config[self.configs] = scores
        same = np.array_equal(by_config[self.configs], scores)
        merged = by_config if same else mean_by_id(scores, self.configs)
        return kendall_tau(merged, mean_by_id(self.seconds, self.configs))


class GraphResult(NamedTuple):
    collection: str
    name: str
    configs: int
    metrics: Metrics

    @classmethod
    def of(cls, collection: str, name: str, rows: ScoredRows, gives_seconds: bool) -> "GraphResult":
        metrics = graph_metrics(kind_of(collection), rows.scores, rows.seconds)
        metrics["distinct_tau"] = rows.distinct_tau(rows.scores, metrics["kendall_tau"])
        if rows.graph_only is not None:
            tau = metrics["graph_only_tau"] = kendall_tau(rows.graph_only, rows.seconds)
            metrics["graph_only_distinct_tau"] = rows.distinct_tau(rows.graph_only, tau)
        if gives_seconds:
            metrics["runtime_error"] = float(np.mean(abs(np.exp(rows.scores) / rows.seconds - 1)))
        return cls(collection, name, len(rows.scores), metrics)


def report(results: Sequence[GraphResult]) -> Report:
    """Means over each collection's graphs, and then over the collections, as on Kaggle."""
    if any("graph_only_tau" in result.metrics for result in results):
        for *_, metrics in results:  # One scored from the graph alone counts in both kinds of mean.
            metrics.setdefault("graph_only_tau", metrics["kendall_tau"])
            metrics.setdefault("graph_only_distinct_tau", metrics["distinct_tau"])
    collections = {
        collection: mean_metrics([r.metrics for r in results if r.collection == collection])
        for collection in dict.fromkeys(result.collection for result in results)
    }
    graphs: list[GraphMetrics] = [
        {"collection": r.collection, "name": r.name, "configs": r.configs, **r.metrics}
        for r in results
    ]
    return {**mean_metrics([*collections.values()]), "collections": collections, "graphs": graphs}


def overall(results: Sequence[GraphResult]) -> Metrics:
    """Only the report's overall means."""
    return mean_metrics([*report(results)["collections"].values()])
