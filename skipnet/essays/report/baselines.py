"""What can be had without reading the essay, fitted to the training part."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale, rows_to_learn_from
from skipnet.essays.results import Baseline


def fit_baselines(essays: Essays, words: np.ndarray, scales: Sequence[Scale]) -> list[Baseline]:
    """The mean score, and the word counts that give each score as often as people did."""
    baselines = []
    for scale, rows in zip(scales, rows_to_learn_from(essays, scales), strict=True):
        scores = essays.scores[rows, scale.column]
        levels, counts = np.unique(scores, return_counts=True)
        cuts = np.quantile(words[rows], np.cumsum(counts)[:-1] / len(rows))
        baselines.append(Baseline(mean=scores.mean(), levels=levels.tolist(), words=cuts.tolist()))
    return baselines


def baseline_scores(
    baselines: Mapping[Scale, Baseline], essays: Essays, words: np.ndarray
) -> Float[np.ndarray, "essays columns 2"]:
    """The score that length gives, and the mean. They are NaN on a prompt that has no baseline."""
    found = np.full((*essays.scores.shape, 2), np.nan)
    for scale, baseline in baselines.items():
        if scale.column < found.shape[1]:
            rows = scale.scored(essays)
            levels = np.searchsorted(baseline["words"], words[rows])
            found[rows, scale.column, 0] = np.take(baseline["levels"], levels)
            found[rows, scale.column, 1] = baseline["mean"]
    return found
