"""Metrics per graph, per collection and overall."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpu_perf.data.collection import kind_of
from tpu_perf.distinct import mean_by_id
from tpu_perf.ranking.metrics import Metrics, Values, graph_metrics, kendall_tau, mean_metrics


class ScoredRows(NamedTuple):
    scores: Values
    seconds: Values
    configs: np.ndarray
    """Rows that repeat a config share a number."""
    graph_only: Values | None = None
    """Where `scores` used frequencies, the scores without them."""

    def distinct_tau(self, scores: Values) -> float | None:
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
        metrics["distinct_tau"] = rows.distinct_tau(rows.scores)
        if rows.graph_only is not None:
            metrics["graph_only_tau"] = kendall_tau(rows.graph_only, rows.seconds)
            metrics["graph_only_distinct_tau"] = rows.distinct_tau(rows.graph_only)
        if gives_seconds:
            metrics["runtime_error"] = float(np.mean(abs(np.exp(rows.scores) / rows.seconds - 1)))
        return cls(collection, name, len(rows.scores), metrics)


def _in_both_modes(results: Sequence[GraphResult]) -> Sequence[GraphResult]:
    """A graph that was scored from the graph alone counts in both kinds of mean."""
    if not any("graph_only_tau" in result.metrics for result in results):
        return results
    copies = {"graph_only_tau": "kendall_tau", "graph_only_distinct_tau": "distinct_tau"}
    return [
        r._replace(
            metrics=r.metrics | {a: r.metrics.get(a, r.metrics[b]) for a, b in copies.items()}
        )
        for r in results
    ]


def by_collection(results: Sequence[GraphResult]) -> dict[str, Metrics]:
    results = _in_both_modes(results)
    return {
        collection: mean_metrics([r.metrics for r in results if r.collection == collection])
        for collection in dict.fromkeys(result.collection for result in results)
    }


def overall(results: Sequence[GraphResult]) -> Metrics:
    """As on Kaggle, each collection counts once."""
    return mean_metrics(list(by_collection(results).values()))


def report(results: Sequence[GraphResult]) -> dict[str, Any]:
    graphs = [
        {"collection": r.collection, "name": r.name, "configs": r.configs, **r.metrics}
        for r in _in_both_modes(results)
    ]
    return {**overall(results), "collections": by_collection(results), "graphs": graphs}
