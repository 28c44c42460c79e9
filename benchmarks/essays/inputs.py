"""ASAP's fold 0."""

import numpy as np

from benchmarks.common import REAL_DATA
from skipnet.essays.data.reading import read_essays
from skipnet.essays.data.splits import listed_split
from skipnet.essays.settings import ScoredColumns

ASAP = REAL_DATA / "asap/training_set_rel3.tsv"


def fold_0():
    """The table, its essays, and the rows of the test part."""
    table, essays, _ = read_essays(ASAP, ScoredColumns())
    return table, essays, listed_split(table, None, ASAP.parent / "folds", 0).test


def some(essays, rows, count):
    """That many of `rows` on each prompt."""
    rows = np.random.default_rng(0).permutation(rows)
    return np.concatenate(
        [rows[essays.prompts[rows] == p][:count] for p in np.unique(essays.prompts)]
    )
