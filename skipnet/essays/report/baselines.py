"""What can be had without reading the essay, fitted to the training part."""

from collections.abc import Sequence

import numpy as np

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
