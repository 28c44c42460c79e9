"""Gradient-boosted trees that predict each option's fitted cost from our network's features."""

import itertools

import numpy as np
from scipy.stats import kendalltau
from sklearn.ensemble import HistGradientBoostingRegressor

from tpu_perf.api import ModelSettings
from tpu_perf.model.grouped.encoder import GroupEncoder

GRID = list(itertools.product((2, 4), (1e-3, 1e-2)))
"""Depth, and the cost below which the target is nearly flat."""
_fitted = {}


def fitted_costs(program):
    """By least absolute error, and above each group's best."""
    if program.path not in _fitted:
        design, groups = program.groups.indicators(program.options), program.groups
        slowdowns, weights = program.seconds / program.seconds.min(), np.ones(len(program.seconds))
        for _ in range(15):
            weighted = design.T * weights
            gram = (weighted @ design).toarray() + 1e-3 * np.eye(design.shape[1])
            costs = np.linalg.solve(gram, weighted @ slowdowns)
            weights = 1 / np.maximum(abs(slowdowns - design @ costs), 3e-4)
        _fitted[program.path] = costs - np.minimum.reduceat(costs, groups.starts)[groups.owners]
    return _fitted[program.path]


def train_trees(programs, frequency, seed):
    """Its settings are chosen by leaving out each of the training programs in turn."""

    def features(program):
        return GroupEncoder(program.graph, ModelSettings(), frequency).graph.features

    known = {program.path: features(program) for program in programs}

    def fit(others, depth, floor):
        trees = HistGradientBoostingRegressor(
            max_iter=60, max_depth=depth, min_samples_leaf=5, max_features=0.5, random_state=seed
        )
        targets = np.concatenate([np.log(fitted_costs(other) + floor) for other in others])
        trees.fit(np.concatenate([known[other.path] for other in others]), targets)
        return lambda program: np.exp(trees.predict(features(program)))[program.options].sum(axis=1)

    def validation_tau(setting):
        return sum(
            kendalltau(fit([p for p in programs if p is not held], *setting)(held), held.seconds)[0]
            for held in programs
        )

    return fit(programs, *max(GRID, key=validation_tau))
