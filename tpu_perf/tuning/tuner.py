"""The search for a space's fastest candidate, by measuring few of them."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from runkit.cli.console import progress_bar
from runkit.storage.rundir import Record
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.tuning.measuring.correctness.outputs import Rejected
from tpu_perf.tuning.measuring.spaces import MAX_TILE_CANDIDATES, Space
from tpu_perf.tuning.measuring.timing import Bench, Call, time_in_turns
from tpu_perf.tuning.search import best_choice
from tpu_perf.tuning.surrogate import next_candidate

MAX_MEASUREMENTS = 1000
POOL = {"layout": 512, "tile": MAX_TILE_CANDIDATES}
NEIGHBOURS = 256
ROUNDS, FINAL_ROUNDS, FINALISTS = 4, 12, 3
LEAST_GAIN = 1.02


class SearchResult(NamedTuple):
    choice: list[int]
    measurements: int
    rejected: list[Record]


@dataclass
class Tuner:
    space: Space
    bench: Bench
    ranker: Ranker | None
    rng: np.random.Generator
    rejected: list[Record] = field(default_factory=list)
    tried: list[list[int]] = field(default_factory=list)

    def run(self, measurements: int, seconds: float) -> tuple[SearchResult, float]:
        """What it found, and the speed-up."""
        deadline, calls = time.perf_counter() + seconds, {0: self.bench.default}
        pool, prior = self._extended(self.space.candidates(POOL[self.space.kind], self.rng), None)
        measured = {0: 1.0}
        for _ in progress_bar(range(measurements - 1), desc="measuring"):
            if len(measured) == len(pool) or time.perf_counter() > deadline:
                break
            index = next_candidate(self.space.coordinates(pool), prior, measured)
            try:
                calls[index] = self.bench.call(pool[index])
            except Rejected as cause:
                self._reject(pool[index], cause)
                measured[index] = np.inf
                continue
            # Beside the fastest so far, so that drift cancels and a slow default costs little.
            fastest = sorted(measured, key=measured.__getitem__)
            own, other = time_in_turns([calls[index], calls[fastest[0]]], ROUNDS).min(0)
            measured[index] = measured[fastest[0]] * own / other
            if own < other and self.space.kind == "layout":
                pool, prior = self._extended(pool, pool[index])
        ranked = [i for i in sorted(measured, key=measured.__getitem__) if i and i in calls]
        while True:
            winner, speed_up = self._final({index: calls[index] for index in ranked[:FINALISTS]})
            try:
                if winner:
                    self.bench.verify_winner(calls[winner])
                break
            except Rejected as cause:
                self._reject(pool[winner], cause)
                ranked.remove(winner)
        self.tried = pool[list(measured)].tolist()
        return SearchResult(pool[winner].tolist(), len(measured), self.rejected), speed_up

    def confirmed(self, result: SearchResult) -> tuple[SearchResult, float] | None:
        """An earlier result with its speed-up now, or None if it has become wrong or slower.

        A program's text omits its callbacks, its arguments' values and the machine's state.
        """
        if not any(result.choice):
            return result, 1.0
        try:
            self.bench.verify_winner(call := self.bench.call(np.array(result.choice)))
        except Rejected:
            return None
        default, own = time_in_turns([self.bench.default, call], 2 * ROUNDS).min(0)
        return (result, float(default / own)) if own < default else None

    def _reject(self, choice: np.ndarray, cause: Rejected) -> None:
        self.rejected.append({"config": self.space.described(choice), "cause": str(cause)})

    def _extended(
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

    def _final(self, finalists: dict[int, Call]) -> tuple[int, float]:
        """The luckiest of many looks faster than it is, so the winner must beat the default
        again, in both halves of fresh timings."""
        if not finalists:
            return 0, 1.0
        seconds = time_in_turns(list(finalists.values()), FINAL_ROUNDS).min(0)
        winner = list(finalists)[seconds.argmin()]
        again = time_in_turns([self.bench.default, finalists[winner]], 2 * FINAL_ROUNDS)
        default, own = np.transpose([again[::2].min(0), again[1::2].min(0)])
        if (default / own).min() < LEAST_GAIN:
            return 0, 1.0
        return winner, float(default.min() / own.min())
