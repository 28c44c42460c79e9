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


class GraphResult(NamedTuple):
    collection: str
    name: str
    configs: int
    metrics: Metrics

    @classmethod
    def of(cls, collection: str, name: str, rows: ScoredRows, gives_seconds: bool) -> "GraphResult":
        metrics = graph_metrics(kind_of(collection), rows.scores, rows.seconds)
        merged = (mean_by_id(column, rows.configs) for column in (rows.scores, rows.seconds))
        metrics["distinct_tau"] = kendall_tau(*merged)
        if gives_seconds:
            metrics["runtime_error"] = float(np.mean(abs(np.exp(rows.scores) / rows.seconds - 1)))
        return cls(collection, name, len(rows.scores), metrics)


def by_collection(results: Sequence[GraphResult]) -> dict[str, Metrics]:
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
        for r in results
    ]
    return {**overall(results), "collections": by_collection(results), "graphs": graphs}
