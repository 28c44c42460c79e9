"""python -m benchmarks.tuning.replay CORPUS [MODULE]

How many measurements each search needs to come within 5% of the best, on the runtimes that
`collect` recorded for MODULE's programs. Every search starts from the default.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import optuna

from benchmarks.common import show
from tpu_perf.api import programs_in
from tpu_perf.tuning.measuring.grid import Grid
from tpu_perf.tuning.surrogate import next_candidate

GOOD, SEEDS = 1.05, 20
TPE_SETTINGS = [
    {"n_startup_trials": start, "multivariate": joint}
    for start, joint in itertools.product((3, 10), (False, True))
]
TPE_PATIENCE = 20
"""After that many repeated suggestions, which are free, a new candidate is drawn at random."""


def ours(grid, times, seed):
    coordinates, measured = grid.coordinates(grid.choices), {}
    while True:
        index = next_candidate(coordinates, None, measured) if measured else 0
        measured[index] = times[index]
        yield index


def at_random(grid, times, seed):
    yield from [0, *(1 + np.random.default_rng(seed).permutation(len(times) - 1))]


def largest_first(grid, times, seed):
    """The simplest rule: down from the largest blocks."""
    yield from [0, *(1 + np.argsort(-grid.block_sizes(grid.choices[1:]).prod(1), kind="stable"))]


def tpe(**settings):
    def search(grid, times, seed):
        """It is given each size's rank, so that it knows their order."""
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, **settings))
        ranks = [np.argsort(np.argsort(sizes)) for sizes in grid.tiles.values()]
        points = [tuple(int(own[i]) for own, i in zip(ranks, c, strict=True)) for c in grid.choices]
        left = list(at_random(grid, times, seed))
        repeats = TPE_PATIENCE
        while True:
            if repeats == TPE_PATIENCE:
                study.enqueue_trial(dict(zip(grid.tiles, points[left[0]], strict=True)))
            trial = study.ask()
            point = [trial.suggest_int(name, 0, len(own) - 1) for name, own in grid.tiles.items()]
            study.tell(trial, times[index := points.index(tuple(point))])
            repeats = 0 if index in left else repeats + 1
            if not repeats:
                left.remove(index)
                yield index

    return search


def recorded(corpus, module):
    """Each program's grid, and its two independent timings of every candidate."""
    for program in programs_in([module]):
        for path in Path(corpus).glob(f"npz/tile/**/{program.file_name}"):
            grid, file = Grid.of(program.tiles, program.default), np.load(path)
            halves = np.stack([file["config_runtime"], file["retest_runtime"]]).astype(float)
            assert halves.shape[1] == len(grid.choices), f"{program.name} lacks candidates"
            yield program.name, grid, halves


def needed(search, grid, halves, seed):
    """A search sees either timing of a candidate, by its seed. The lesser is taken as true."""
    seen, true = np.random.default_rng(seed).permuted(halves, axis=0)[0], halves.min(0)
    order = enumerate(search(grid, seen, seed), 1)
    return next(count for count, index in order if true[index] <= GOOD * true.min())


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    module = sys.argv[2] if len(sys.argv) > 2 else "benchmarks.tuning.unseen"
    programs = list(recorded(sys.argv[1], module))
    for name, grid, halves in programs:
        best = halves.min(0).argmin()
        good = int(np.sum(halves.min(0) <= GOOD * halves.min()))
        largest = bool((grid.block_sizes(grid.choices)[best] == grid.largest).all())
        show(
            name,
            candidates=len(grid.choices),
            good=good,
            best=grid.config_of(grid.choices[best]),
            is_largest=largest,
        )
    searches = {"ours": ours, "random": at_random, "largest first": largest_first}
    for name, search in (searches | {f"TPE {own}": tpe(**own) for own in TPE_SETTINGS}).items():
        counts = [[needed(search, *own[1:], seed) for seed in range(SEEDS)] for own in programs]
        show(name, measurements=np.mean(counts), by_program=np.mean(counts, 1).round(1).tolist())
