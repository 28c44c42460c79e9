"""python -m benchmarks.tuning.replay CORPUS [RUN]

How many measurements each search needs to come within 5% of the best, on the runtimes that
`collect` recorded for the unseen programs. Every search starts from the default. RUN is a tile run
that was trained on other programs.
"""

import itertools
import sys
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from optuna.distributions import IntDistribution
from optuna.trial import TrialState, create_trial

from benchmarks.common import show
from tpu_perf.api import Ensemble, programs_in, read_npz
from tpu_perf.ranking.metrics import kendall_tau
from tpu_perf.tuning.measuring.grid import Grid
from tpu_perf.tuning.surrogate import next_candidate

GOOD, SEEDS = 1.05, 20
TPE_SETTINGS = [
    {"n_startup_trials": start, "multivariate": joint}
    for start, joint in itertools.product((3, 10), (False, True))
]


def ours(grid, times, seed, prior=None):
    coordinates, measured = grid.coordinates(grid.choices), {}
    while True:
        index = next_candidate(coordinates, prior, measured) if measured else 0
        measured[index] = times[index]
        yield index


def at_random(grid, times, seed):
    yield from [0, *(1 + np.random.default_rng(seed).permutation(len(times) - 1))]


def largest_first(grid, times, seed):
    """The simplest rule: down from the largest blocks."""
    yield from [0, *(1 + np.argsort(-grid.block_sizes(grid.choices[1:]).prod(1), kind="stable"))]


def tpe(**settings):
    def search(grid, times, seed):
        """It is given each size's rank, so that it knows their order. Where it suggests a
        candidate again, the nearest new one is measured, so no measurement is wasted."""
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, **settings))
        ranks = [np.argsort(np.argsort(sizes)) for sizes in grid.tiles.values()]
        points = np.column_stack([own[c] for own, c in zip(ranks, grid.choices.T, strict=True)])
        axes = {name: IntDistribution(0, len(own) - 1) for name, own in grid.tiles.items()}
        index, handicaps = 0, np.random.default_rng(seed).random(len(points)) / 2
        while True:
            yield index
            handicaps[index] = np.inf
            point = dict(zip(axes, points[index].tolist(), strict=True))
            study.add_trial(create_trial(params=point, distributions=axes, value=times[index]))
            trial = study.ask(axes)
            study.tell(trial, state=TrialState.FAIL)  # It has only suggested.
            gaps = points - [trial.params[name] for name in axes]
            index = (np.square(gaps).sum(1) + handicaps).argmin()

    return search


def recorded(corpus):
    """Each program's file, its grid, and two independent timings of every candidate."""
    for program in programs_in(["benchmarks.tuning.unseen"]):
        [path] = Path(corpus).glob(f"npz/tile/**/{program.file_name}")
        grid, file = Grid.of(program.tiles, program.default), np.load(path)
        halves = np.stack([file["config_runtime"], file["retest_runtime"]]).astype(float)
        assert halves.shape[1] == len(grid.choices), f"{program.name} lacks candidates"
        yield path, grid, halves


def needed(search, grid, halves, seed):
    """A search sees either timing of a candidate, by its seed. The lesser is taken as true."""
    seen, true = np.random.default_rng(seed).permuted(halves, axis=0)[0], halves.min(0)
    order = enumerate(search(grid, seen, seed), 1)
    return next(count for count, index in order if true[index] <= GOOD * true.min())


def compare(name, searches, programs):
    counts = [
        [needed(search, grid, halves, seed) for seed in range(SEEDS)]
        for search, (_, grid, halves) in zip(searches, programs, strict=False)
    ]
    show(name, measurements=np.mean(counts), by_program=np.mean(counts, 1).round(1).tolist())


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    programs = list(recorded(sys.argv[1]))
    for path, grid, halves in programs:
        true = halves.min(0)
        best, good = grid.choices[[true.argmin()]], int(np.sum(true <= GOOD * true.min()))
        largest = bool((grid.block_sizes(best) == grid.largest).all())
        show(
            path.stem,
            candidates=len(true),
            good=good,
            best=grid.config_of(*best),
            is_largest=largest,
        )
    searches = {"ours": ours, "random": at_random, "largest first": largest_first}
    for name, search in (searches | {f"TPE {own}": tpe(**own) for own in TPE_SETTINGS}).items():
        compare(name, itertools.repeat(search), programs)
    for run in map(Ensemble.load, sys.argv[2:]):
        files = [read_npz(path) for path, *_ in programs]
        priors = [run.score(graph, configs.values) for graph, configs in files]
        compare("ours with a run", [partial(ours, prior=prior) for prior in priors], programs)
        taus = [
            kendall_tau(prior, own.runtimes) for prior, (_, own) in zip(priors, files, strict=True)
        ]
        show("the run alone", kendall_tau=np.mean(taus))
