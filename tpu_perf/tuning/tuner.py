"""The search for a space's fastest candidate, by measuring few of them."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from runkit.cli.console import progress_bar
from runkit.errors import UserError
from tpu_perf.tuning.measuring.correctness.outputs import Rejected
from tpu_perf.tuning.measuring.grid import MAX_CANDIDATES
from tpu_perf.tuning.measuring.spaces import Space, TileSpace
from tpu_perf.tuning.measuring.timing import Executable, Harness, time_interleaved
from tpu_perf.tuning.results import Measurement, Rejection
from tpu_perf.tuning.surrogate import next_candidate
from tpu_perf.tuning.tuned import Tuned

MAX_MEASUREMENTS = 1000
POOL = {"layout": 512, "tile": MAX_CANDIDATES}
NEIGHBOURS = 256
ROUNDS, FINAL_ROUNDS, FINALISTS = 4, 12, 3
MIN_SPEED_UP, CLEAR_SPEED_UP = 1.02, 1.5
"""A winner needs the first. A cached one that shows the second at once is timed no further."""
MIN_ROUNDS_WON = 0.8
"""An equal candidate would win as many of the last 24 rounds once in 1,000 times."""
type Choice = tuple[int, ...]


@dataclass(frozen=True)
class Limits:
    """The keywords of `autotune` that govern a search."""

    run: str | None
    measurements: int
    seconds: float
    memory: float | None
    tolerance: float | None
    seed: int

    def __post_init__(self) -> None:
        if not 1 <= self.measurements <= MAX_MEASUREMENTS:
            raise UserError(f"measurements is {self.measurements}; give 1 to {MAX_MEASUREMENTS:,}")
        for name, value in (("tolerance", self.tolerance), ("memory", self.memory)):
            if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
                raise UserError(f"{name} is {value}; give a finite number of at least 0")


class TuningResult(NamedTuple):
    choice: list[int]
    measurements: int
    rejected: list[Rejection]


class Tuner:
    """Bayesian optimisation over a space, with a trained ranker's scores as the prior."""

    def __init__(self, space: Space, harness: Harness, limits: Limits) -> None:
        if limits.run and isinstance(space, TileSpace) and not space.grid.tiles:
            raise UserError("a run ranks block sizes or layouts; list tiles, or leave out run")
        self.space, self.harness, self.limits = space, harness, limits
        self.ranker = None
        if limits.run:
            # Imported late, since Flax would double the start-up of a program that needs no run.
            from tpu_perf.tuning.search import load_for_tuning

            self.ranker = load_for_tuning(limits.run, space.kind)
        self.rng = np.random.default_rng(limits.seed)
        self.rejected: list[Rejection] = []
        self.tried: list[list[int]] = []
        self._default: Choice = (0,) * len(space.sizes)
        self._calls: dict[Choice, Executable] = {self._default: harness.default}
        self._turns: dict[Choice, list[float]] = defaultdict(list)

    def run(self) -> tuple[TuningResult, float]:
        """The fastest candidate that is right, and its speed-up."""
        measured = self._search()
        self.tried = [list(choice) for choice in measured]
        ranked = [
            c for c in sorted(measured, key=measured.__getitem__) if any(c) and c in self._calls
        ]
        while True:
            winner, speed_up = self._pick_winner(ranked[:FINALISTS])
            try:
                if any(winner):
                    self.harness.verify_winner(self._calls[winner])
                return TuningResult(list(winner), len(measured), self.rejected), speed_up
            except Rejected as cause:
                self._reject(winner, cause)
                ranked.remove(winner)

    def revalidate(self, result: TuningResult) -> tuple[TuningResult, float] | None:
        """An earlier result with its speed-up now, or None if it has become wrong or slower.

        A program's text omits its callbacks, its arguments' values and the machine's state.
        """
        if not any(choice := tuple(result.choice)):
            return result, 1.0
        try:
            self.harness.verify_winner(call := self.harness.call(np.array(choice)))
        except Rejected:
            return None
        self._calls[choice] = call
        for rounds in (ROUNDS // 2, 2 * ROUNDS):
            default, own = self._time([self._default, choice], rounds).min(0)
            if default / own > CLEAR_SPEED_UP:
                break
        return (result, float(default / own)) if own < default else None

    def tuned(self, result: TuningResult, speed_up: float, cached: bool) -> Tuned:
        space, choice, timings = self.space, np.array(result.choice), []
        for own, turns in self._turns.items():
            roles = ["chosen"] * (list(own) == result.choice) + ["default"] * (not any(own))
            low, middle, high = np.quantile(turns, [0.1, 0.5, 0.9]).tolist()
            config, role = space.labels_of(np.array(own)), ", ".join(roles)
            timings.append(
                Measurement(config=config, seconds=middle, interval=(low, high), role=role)
            )
        timings.sort(key=lambda own: own["seconds"])
        function, config = space.function_of(choice), space.config_of(choice)
        return Tuned(
            function, config, speed_up, result.measurements, result.rejected, cached, timings
        )

    def _search(self) -> dict[Choice, float]:
        """The times of those that were tried, as shares of the default's."""
        deadline, space = time.perf_counter() + self.limits.seconds, self.space
        pool, prior = self._grow_pool(space.candidates(POOL[space.kind], self.rng), None)
        measured = {0: 1.0}
        for left in progress_bar(range(self.limits.measurements - 1, 0, -1), desc="measuring"):
            if len(measured) == len(pool) or time.perf_counter() > deadline:
                break
            coordinates = space.coordinates(pool)
            index = next_candidate(coordinates, prior, measured)
            best = min(measured, key=measured.__getitem__)
            choice, fastest = map(tuple, pool[[index, best]].tolist())
            if self.harness.compiles_ahead and left > 1 and len(measured) + 1 < len(pool):
                # Most candidates lose. A wrong guess wastes only an idle core's time.
                losing = measured | {index: 1.2 * measured[best]}
                self.harness.prepare(pool[next_candidate(coordinates, prior, losing)])
            try:
                self._calls[choice] = self.harness.call(pool[index])
            except Rejected as cause:
                self._reject(choice, cause)
                measured[index] = np.inf
                continue
            # Beside the fastest so far, so that drift cancels and a slow default costs little.
            own, other = self._time([choice, fastest], ROUNDS).min(0)
            measured[index] = measured[best] * own / other
            if own < other and space.kind == "layout":
                pool, prior = self._grow_pool(pool, pool[index])
        return {tuple(pool[index].tolist()): share for index, share in measured.items()}

    def _time(self, choices: list[Choice], rounds: int) -> Float[np.ndarray, "rounds choices"]:
        seconds = time_interleaved([self._calls[choice] for choice in choices], rounds)
        for choice, own in zip(choices, seconds.T, strict=True):
            self._turns[choice] += own[np.isfinite(own)].tolist()
        return seconds

    def _reject(self, choice: Choice, cause: Rejected) -> None:
        self._turns.pop(choice, None)
        self._calls.pop(choice, None)
        self.rejected.append(
            {"config": self.space.labels_of(np.array(choice)), "cause": str(cause)}
        )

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
                from tpu_perf.tuning.search import best_choice

                near[0] = best_choice(ranker, space.graph, space.values(pool)[0], seconds=2)[0]
            pool = np.concatenate([pool, near])
            pool = pool[np.sort(np.unique(pool, axis=0, return_index=True)[1])]
        return pool, ranker.score(space.graph, space.values(pool)) if ranker else None

    def _pick_winner(self, finalists: list[Choice]) -> tuple[Choice, float]:
        """The luckiest of many looks faster than it is, so the winner must beat the default
        again: in both halves of fresh timings, and in most of their rounds."""
        if not finalists:
            return self._default, 1.0
        winner = finalists[self._time(finalists, FINAL_ROUNDS).min(0).argmin()]
        again = self._time([self._default, winner], 2 * FINAL_ROUNDS)
        default, own = np.transpose([again[::2].min(0), again[1::2].min(0)])
        if (default / own).min() < MIN_SPEED_UP or np.greater(*again.T).mean() < MIN_ROUNDS_WON:
            return self._default, 1.0
        return winner, float(default.min() / own.min())
