"""The search for a space's fastest candidate, by measuring few of them."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from runkit.cli.console import progress_bar
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.tuning.measuring.correctness.outputs import Rejected
from tpu_perf.tuning.measuring.spaces import MAX_TILE_CANDIDATES, Space
from tpu_perf.tuning.measuring.timing import Executable, Harness, time_interleaved
from tpu_perf.tuning.results import Rejection
from tpu_perf.tuning.search import best_choice
from tpu_perf.tuning.surrogate import next_candidate

MAX_MEASUREMENTS = 1000
POOL = {"layout": 512, "tile": MAX_TILE_CANDIDATES}
NEIGHBOURS = 256
ROUNDS, FINAL_ROUNDS, FINALISTS = 4, 12, 3
MIN_SPEED_UP, CLEAR_SPEED_UP = 1.02, 1.5
"""A winner needs the first. A cached one that shows the second at once is timed no further."""


class TuningResult(NamedTuple):
    choice: list[int]
    measurements: int
    rejected: list[Rejection]


@dataclass
class Tuner:
    """Bayesian optimisation over a space, with a trained ranker's scores as the prior."""

    space: Space
    harness: Harness
    ranker: Ranker | None
    rng: np.random.Generator
    rejected: list[Rejection] = field(default_factory=list)
    tried: list[list[int]] = field(default_factory=list)

    def run(self, measurements: int, seconds: float) -> tuple[TuningResult, float]:
        """The fastest candidate that is right, and its speed-up."""
        deadline, calls = time.perf_counter() + seconds, {0: self.harness.default}
        pool, prior = self._grow_pool(self.space.candidates(POOL[self.space.kind], self.rng), None)
        measured = {0: 1.0}
        for _ in progress_bar(range(measurements - 1), desc="measuring"):
            if len(measured) == len(pool) or time.perf_counter() > deadline:
                break
            index = next_candidate(self.space.coordinates(pool), prior, measured)
            try:
                calls[index] = self.harness.call(pool[index])
            except Rejected as cause:
                self._reject(pool[index], cause)
                measured[index] = np.inf
                continue
            # Beside the fastest so far, so that drift cancels and a slow default costs little.
            fastest = sorted(measured, key=measured.__getitem__)
            own, other = time_interleaved([calls[index], calls[fastest[0]]], ROUNDS).min(0)
            measured[index] = measured[fastest[0]] * own / other
            if own < other and self.space.kind == "layout":
                pool, prior = self._grow_pool(pool, pool[index])
        ranked = [i for i in sorted(measured, key=measured.__getitem__) if i and i in calls]
        while True:
            winner, speed_up = self._pick_winner({i: calls[i] for i in ranked[:FINALISTS]})
            try:
                if winner:
                    self.harness.verify_winner(calls[winner])
                break
            except Rejected as cause:
                self._reject(pool[winner], cause)
                ranked.remove(winner)
        self.tried = pool[list(measured)].tolist()
        return TuningResult(pool[winner].tolist(), len(measured), self.rejected), speed_up

    def revalidate(self, result: TuningResult) -> tuple[TuningResult, float] | None:
        """An earlier result with its speed-up now, or None if it has become wrong or slower.

        A program's text omits its callbacks, its arguments' values and the machine's state.
        """
        if not any(result.choice):
            return result, 1.0
        try:
            self.harness.verify_winner(call := self.harness.call(np.array(result.choice)))
        except Rejected:
            return None
        for rounds in (ROUNDS // 2, 2 * ROUNDS):
            default, own = time_interleaved([self.harness.default, call], rounds).min(0)
            if default / own > CLEAR_SPEED_UP:
                break
        return (result, float(default / own)) if own < default else None

    def _reject(self, choice: np.ndarray, cause: Rejected) -> None:
        self.rejected.append({"config": self.space.config_of(choice), "cause": str(cause)})

    def _grow_pool(
        self, pool: np.ndarray, best: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """With the run's scores. Layouts are too many to list, so the pool grows round the best."""
        space, ranker = self.space, self.ranker
        if space.kind == "layout":
            near = np.tile(pool[0] if best is None else best, (NEIGHBOURS, 1))
            ops = self.rng.integers(len(space.sizes), size=NEIGHBOURS)
            near[np.arange(NEIGHBOURS), ops] = self.rng.integers(space.sizes[ops])
            if ranker and best is None:
                near[0] = best_choice(ranker, space.graph, space.values(pool)[0], seconds=2)[0]
            pool = np.concatenate([pool, near])
            pool = pool[np.sort(np.unique(pool, axis=0, return_index=True)[1])]
        return pool, ranker.score(space.graph, space.values(pool)) if ranker else None

    def _pick_winner(self, finalists: dict[int, Executable]) -> tuple[int, float]:
        """The luckiest of many looks faster than it is, so the winner must beat the default
        again, in both halves of fresh timings."""
        if not finalists:
            return 0, 1.0
        seconds = time_interleaved(list(finalists.values()), FINAL_ROUNDS).min(0)
        winner = list(finalists)[seconds.argmin()]
        again = time_interleaved([self.harness.default, finalists[winner]], 2 * FINAL_ROUNDS)
        default, own = np.transpose([again[::2].min(0), again[1::2].min(0)])
        if (default / own).min() < MIN_SPEED_UP:
            return 0, 1.0
        return winner, float(default.min() / own.min())
