"""Ask and tell: a trained run as the prior, and the user's measurements as the evidence."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float

from runkit.errors import UserError
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.distinct import distinct, mean_by_id
from tpu_perf.jobs.report import GraphResult, ScoredRows
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.model.grouped.groups import Groups
from tpu_perf.ranking.metrics import kendall_tau
from tpu_perf.tuning.active.acquisition import most_informative
from tpu_perf.tuning.active.linear_model import LinearModel, Options, Posterior, noise_variance
from tpu_perf.tuning.results import ReplayResult

BATCH, POOL = 8, 512
MAX_MEASUREMENTS, MAX_CELLS = 2048, 200_000_000
"""The second bounds measurements x effects, and with it the memory."""
CELLS_AT_ONCE = 1 << 20
RANKING_COST_SCALE = 0.02
"""A ranking loss leaves costs without units. This is a first guess, which measurements correct."""


class Estimate(NamedTuple):
    """For each row of the file, in the unit of the measurements. Before any, the fastest is 1."""

    scores: Float[np.ndarray, " rows"]
    uncertainty: Float[np.ndarray, " rows"]
    """One standard deviation, under the model."""


class ActiveRanker:
    """Ranks the rows of a layout file, and improves as it is told their runtimes.

    Args:
        run: A layout run with the group network.
        file: The configs to rank. Its runtimes, if it has any, are not used.
        graph_only: Do not use how often each option occurs in the file.
        seed: Chooses the configs among which `ask` looks.
    """

    def __init__(
        self, run: str | Path, file: str | Path, *, graph_only: bool = False, seed: int = 0
    ) -> None:
        ranker = Ranker.load(run)
        if not ranker.is_grouped:
            raise UserError(f"{run}: has no cost for each group; give a default layout run")
        graph, configs = read_npz(file, "layout")
        self.simulated = ranker.run.description["simulated"] or graph.simulated
        self._groups, self._seed = Groups(graph), seed
        choices = configs.values[:, self._groups.leaders]
        self._config_of_row, self._row_of_config = distinct(choices)
        self._choices = choices[self._row_of_config]
        scale = 1 if ranker.settings.loss == "mse" else RANKING_COST_SCALE
        self._model = LinearModel(self._groups, scale * ranker.table(graph, not graph_only).costs)
        self._limit = min(MAX_MEASUREMENTS, MAX_CELLS // self._model.size)
        self._told, self._runtimes = np.zeros(0, int), np.zeros(0)

    def ask(self, count: int = BATCH) -> list[int]:
        """The most informative rows that are still unmeasured: `count`, or all that are left.

        Asking for a few at a time lets each answer guide the next question.
        """
        self.check_room(count)
        left = np.setdiff1d(np.arange(len(self._choices)), self._told)
        if not len(left):
            return []
        rng = np.random.default_rng([self._seed, len(self._told)])
        pool = rng.permutation(left)[: max(POOL, 2 * count)]
        posterior, options = self._fit()[0], self._options(pool)
        means = self._model.means(posterior, options)
        covariance = self._model.covariance(posterior, options)
        chosen = most_informative(means, covariance, min(count, len(pool)))
        return self._row_of_config[pool[chosen]].tolist()

    def tell(self, rows: Sequence[int], runtimes: Sequence[float]) -> None:
        """Record the `runtimes` of any `rows`, in any one unit, with infinity for a failure.

        Raises `UserError` for a row out of range, a runtime not above 0, or too many in all.
        """
        numbers, times = np.ravel(rows), np.ravel(runtimes).astype(float)
        self.check_room(len(numbers))
        if len(numbers) != len(times) or not (times > 0).all():
            raise UserError("give one runtime above 0 for each row")
        if not np.isin(numbers, np.arange(len(self._config_of_row))).all():
            raise UserError(f"the file has rows 0 to {len(self._config_of_row) - 1}")
        self._told = np.r_[self._told, self._config_of_row[numbers.astype(int)]]
        self._runtimes = np.r_[self._runtimes, times]

    def estimate(self) -> Estimate:
        """Every row's runtime. A measured config keeps the mean of its measurements."""
        posterior, fastest = self._fit()
        slowdowns = self._of_every_config(self._model.means, posterior)
        if not np.isfinite(self._runtimes).any():
            slowdowns -= slowdowns.min()
        variances = self._of_every_config(self._model.variances, posterior)
        uncertainty = fastest * np.sqrt(variances + noise_variance(slowdowns))
        scores = fastest * (1 + slowdowns)
        ids, examples = distinct(self._told)
        scores[self._told[examples]] = mean_by_id(self._runtimes, ids)
        return Estimate(scores[self._config_of_row], uncertainty[self._config_of_row])

    def check_room(self, count: int) -> None:
        """Raises `UserError` unless `count` more measurements are within the limit."""
        if not 0 <= count <= self._limit - len(self._told):
            raise UserError(f"this file can take 0 to {self._limit:,} measurements; train on more")

    def _fit(self) -> tuple[Posterior, float]:
        ran = np.isfinite(self._runtimes)
        fastest = self._runtimes[ran].min() if ran.any() else 1
        slowdowns = self._runtimes[ran] / fastest - 1
        return self._model.fit(self._options(self._told[ran]), slowdowns), fastest

    def _options(self, configs: np.ndarray) -> Options:
        return self._groups.starts + self._choices[configs]

    def _of_every_config(self, measure: Callable, posterior: Posterior) -> np.ndarray:
        cells = len(self._choices) * (self._choices.shape[1] + len(self._told))
        parts = np.array_split(np.arange(len(self._choices)), 1 + cells // CELLS_AT_ONCE)
        return np.concatenate([measure(posterior, self._options(part)) for part in parts])


def replay(
    run: str | Path,
    file: str | Path,
    measurements: int = 64,
    *,
    graph_only: bool = False,
    seed: int = 0,
) -> ReplayResult:
    """Play ask and tell on a labelled file, whose runtimes stand in for a TPU.

    Args:
        run, file, graph_only, seed: As for `ActiveRanker`.
        measurements: The most runtimes to look at.

    Returns:
        The `measured_rows`, every row's `scores` and `uncertainty` in seconds, and the metrics of
        those scores. `unmeasured_tau` leaves out the configs that were measured.
    """
    ranker = ActiveRanker(run, file, graph_only=graph_only, seed=seed)
    ranker.check_room(measurements)
    graph, configs = read_npz(file, "layout", labelled=True)
    seconds = configs.seconds
    measured: list[int] = []
    while rows := ranker.ask(min(BATCH, measurements - len(measured))):
        ranker.tell(rows, seconds[rows])
        measured += rows
    scores, uncertainty = ranker.estimate()

    ids = distinct(configs.values).ids
    result = GraphResult.of("layout", graph.name, ScoredRows(scores, seconds, ids), False)
    rest = ~np.isin(ids, ids[measured])
    replayed = {
        **result.metrics,
        "unmeasured_tau": kendall_tau(scores[rest], seconds[rest]) if rest.any() else None,
        "measured_rows": measured,
        "scores": scores.tolist(),
        "uncertainty": uncertainty.tolist(),
        "simulated": ranker.simulated,
    }
    return cast(ReplayResult, replayed)
