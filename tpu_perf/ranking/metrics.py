"""How well scores rank one graph's configs. Lower scores and lower runtimes are faster."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import Float
from scipy import stats

from tpu_perf.data.graph import Kind
from tpu_perf.results import Metrics

type Values = Float[np.ndarray, " configs"]


def kendall_tau(scores: Values, runtimes: Values) -> float | None:
    """Tau-b. None if all runtimes tie, since there is no order to find; 0 if all scores do."""
    if np.ptp(runtimes) == 0:
        return None
    return float(stats.kendalltau(scores, runtimes).statistic) if np.ptp(scores) else 0.0


def _ordered_pair_accuracy(scores: Values, runtimes: Values, tau: float) -> float:
    """Of the pairs whose runtimes differ, the share whose scores differ in the same direction."""
    by_score, by_runtime = (np.unique(x, return_inverse=True)[1] for x in (scores, runtimes))
    scores_differ, runtimes_differ = _unequal_pairs(by_score), _unequal_pairs(by_runtime)
    either_differs = _unequal_pairs(by_score * len(scores) + by_runtime)
    concordant_plus_discordant = scores_differ + runtimes_differ - either_differs
    concordant_minus_discordant = tau * np.sqrt(scores_differ * runtimes_differ)
    concordant = round((concordant_plus_discordant + concordant_minus_discordant) / 2)
    return concordant / runtimes_differ


def top_k_error(scores: Values, runtimes: Values, k: int) -> float:
    """best runtime among the k lowest scores / best runtime - 1"""
    return float(runtimes[np.argsort(scores, kind="stable")[:k]].min() / runtimes.min() - 1)


def kaggle_score(kind: Kind, scores: Values, runtimes: Values) -> float | None:
    """Tile: 1 - top-5 error. Layout: tau of the submitted order, in which nothing ties."""
    if kind == "tile":
        return 1 - top_k_error(scores, runtimes, 5)
    return kendall_tau(np.argsort(scores, kind="stable").argsort(), runtimes)


def graph_metrics(kind: Kind, scores: Values, runtimes: Values) -> Metrics:
    return {
        "kendall_tau": (tau := kendall_tau(scores, runtimes)),
        "opa": None if tau is None else _ordered_pair_accuracy(scores, runtimes, tau),
        "top1_error": top_k_error(scores, runtimes, 1),
        "top5_error": top_k_error(scores, runtimes, 5),
        "kaggle_score": kaggle_score(kind, scores, runtimes),
    }


def mean_metrics(items: Sequence[Mapping[str, Any]]) -> Metrics:
    """Each item counts once, in every metric that is defined for it."""
    means = {}
    for name in items[0]:
        values = [value for item in items if (value := item.get(name)) is not None]
        means[name] = sum(values) / len(values) if values else None
    return cast(Metrics, means)


def _unequal_pairs(values: np.ndarray) -> float:
    counts = np.unique(values, return_counts=True)[1].astype(float)
    return float(len(values) ** 2 - counts @ counts) / 2
