"""A Bayesian linear model of one program's runtimes, with a ranker's costs as its prior.

A runtime is a sum of one cost for each group. An option's cost is the ranker's, times an unknown
scale, plus an effect of its own and one for each slot, which it shares with the options that give
that slot the same layout. Runtimes are relative: 0 is the fastest that was measured.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from tpu_perf.distinct import mean_by_id
from tpu_perf.model.grouped.groups import Groups
from tpu_perf.model.grouped.physics import slots_of
from tpu_perf.model.grouped.prior import WASTE_EXPONENT
from tpu_perf.tuning.gaussian import Update, condition

type Options = Int[np.ndarray, "configs groups"]

MIN_EFFECT = 3e-4
PADDING_EFFECT = 3e-3
"""The effect of a slot that the ranker calls free, as a share of what its padding could cost."""
NOISE, NON_ADDITIVE = 5e-4, 0.03
"""A measurement's error: a share of the runtime, and a share of its slowdown."""
DEGREES_OF_FREEDOM, REWEIGHTINGS = 3, 4
"""Effects and errors have Student's heavy tails, which reweighting a Gaussian model gives."""


class Posterior(NamedTuple):
    prior_variances: Float[np.ndarray, " effects"]
    update: Update


class LinearModel:
    def __init__(self, groups: Groups, costs: Float[np.ndarray, " options"]) -> None:
        self._groups, self._costs = groups, costs
        slots = slots_of(groups)
        at_stake = slots.varies * np.exp(WASTE_EXPONENT * slots.log_waste)
        effects = [sparse.eye_array(len(costs))]
        sizes = [np.hypot(costs, PADDING_EFFECT * at_stake.sum(axis=1)) / 2]
        for values, stakes in zip(groups.slot_values.T, at_stake.T, strict=True):
            effects.append(sparse.eye_array(values.max() + 1, format="csr")[values])
            shared = np.full(values.max() + 1, np.inf)
            np.minimum.at(shared, values, costs)
            sizes.append(np.hypot(shared, PADDING_EFFECT * mean_by_id(stakes, values)))
        # The last two effects are the scale of the ranker's costs, and the intercept.
        overall = np.column_stack([costs, np.full(len(costs), 1 / len(groups.sizes))])
        self._effects = sparse.hstack([*effects, overall], format="csr")
        self._variances = np.r_[np.concatenate(sizes) ** 2 + MIN_EFFECT**2, 0.5, 1]

    @property
    def size(self) -> int:
        return len(self._variances)

    def fit(self, options: Options, slowdowns: Float[np.ndarray, " configs"]) -> Posterior:
        design = self._design(options)
        residuals = slowdowns - self._costs[options].sum(axis=1)
        variances, noise = self._variances, noise_variance(slowdowns)
        for _ in range(REWEIGHTINGS):
            with_effects = (design * variances).toarray()
            update = condition(design @ with_effects.T + np.diag(noise), with_effects, residuals)
            posterior = Posterior(variances, update)
            variances = _reweighted(self._variances, update.shift**2 + update.variances(variances))
            variances[-2:] = self._variances[-2:]
            noise = _reweighted(noise_variance(slowdowns), (residuals - design @ update.shift) ** 2)
        return posterior

    def means(self, posterior: Posterior, options: Options) -> Float[np.ndarray, " configs"]:
        return (self._costs + self._effects @ posterior.update.shift)[options].sum(axis=1)

    def variances(self, posterior: Posterior, options: Options) -> Float[np.ndarray, " configs"]:
        design = self._design(options)
        explained = np.square(design @ posterior.update.explained.T).sum(axis=1)
        return np.maximum(design**2 @ posterior.prior_variances - explained, 0)

    def covariance(
        self, posterior: Posterior, options: Options
    ) -> Float[np.ndarray, "configs configs"]:
        design = self._design(options)
        explained = design @ posterior.update.explained.T
        return design @ (design * posterior.prior_variances).T.toarray() - explained @ explained.T

    def _design(self, options: Options) -> sparse.csr_array:
        return self._groups.indicators(options) @ self._effects


def noise_variance(slowdowns: np.ndarray) -> np.ndarray:
    return NOISE**2 + (NON_ADDITIVE * slowdowns) ** 2


def _reweighted(variances: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return (DEGREES_OF_FREEDOM * variances + squares) / (DEGREES_OF_FREEDOM + 1)
