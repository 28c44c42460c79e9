"""python -m benchmarks.tuning.autotuning CORPUS

Tiles, on programs that the starting run never saw: first replayed against the corpus's exhaustive
timings, and then live. Last, layouts live, with no run.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import gmean

from benchmarks.common import show
from benchmarks.tuning.corpus import FOLDS, TILE, defaults, write_fold
from runkit.stopwatch import Stopwatch
from tpu_perf.api import Ensemble, autotune, programs_in, read_npz, train
from tpu_perf.ranking.metrics import kendall_tau
from tpu_perf.tuning.measuring.spaces import space_of
from tpu_perf.tuning.measuring.timing import Harness, time_interleaved
from tpu_perf.tuning.surrogate import next_candidate

GOOD, BUDGET = 1.05, 10


def replayed(coordinates, prior, times):
    """The best time after each measurement, as a multiple of the exhaustive best."""
    measured = {0: times[0]}
    while len(measured) < BUDGET or min(measured.values()) > GOOD * times.min():
        index = next_candidate(coordinates, prior, measured)
        measured[index] = times[index]
    return np.minimum.accumulate(list(measured.values())) / times.min()


def at_random(times):
    rng = np.random.default_rng(0)
    orders = [np.r_[0, 1 + rng.permutation(len(times) - 1)] for _ in range(2000)]
    return [np.minimum.accumulate(times[order]) / times.min() for order in orders]


def summary(curves):
    ends = np.array([curve[BUDGET - 1] for curve in curves])
    return {
        "measurements_needed": np.mean([1 + np.argmax(curve <= GOOD) for curve in curves]),
        "within_5_percent_in_budget": np.mean(ends <= GOOD),
        "mean_excess_in_budget": ends.mean() - 1,
    }


def live(program, space, every, run, best):
    """The speed-up over the default and the excess over the exhaustive best, timed afresh."""
    arguments = program.example()
    choices = {"tiles": program.tiles, "default": program.default}
    with Stopwatch() as watch:
        tuned = autotune(
            program.function, *arguments, **choices, run=run, measurements=BUDGET, cache=False
        )
    seconds = watch.seconds + watch.compile_seconds
    harness = Harness(space)
    [chosen] = [choice for choice in every if space.config_of(choice) == tuned.config]
    calls = [harness.default, harness.call(chosen), harness.call(every[best])]
    default, ours, exhaustive = time_interleaved(calls, 16).min(0)
    return default / ours, ours / exhaustive, seconds


def tiles(corpus, scratch):
    programs = {program.file_name: program for program in programs_in(["tiles"])}
    curves, taus, lives = {"with a run": [], "with none": [], "random": []}, [], {}
    unblocked = []
    for fold in range(FOLDS):
        *_, test = write_fold(corpus, TILE, fold, folder := scratch / str(fold))
        train(defaults(TILE, fold), folder, run := folder / "run")
        ensemble = Ensemble.load(run)
        for path in test:
            (graph, configs), retest = read_npz(path), np.load(path)["retest_runtime"]
            program, times = programs[path.name], np.minimum(configs.runtimes, retest)
            prior = ensemble.score(graph, configs.values)
            space = space_of(program.function, program.example(), program.tiles, program.default)
            every = space.candidates(len(times), np.random.default_rng(0))
            np.testing.assert_array_equal(space.values(every), configs.values)
            coordinates = space.coordinates(every)
            unblocked.append(times[coordinates.sum(1).argmax()] <= GOOD * times.min())
            taus.append([kendall_tau(x, configs.runtimes) for x in (prior, retest)])
            curves["with a run"].append(replayed(coordinates, prior, times))
            curves["with none"].append(replayed(coordinates, None, times))
            curves["random"] += at_random(times)
            lives[program.name] = live(program, space, every, run, times.argmin())
    show("tile tau", **dict(zip(("unseen", "retest"), np.mean(taus, 0), strict=True)))
    show("largest sizes", within_5_percent=np.mean(unblocked))
    for name, found in curves.items():
        show(f"replayed, {name}", **summary(found))
    speed_ups, excess, seconds = np.transpose(list(lives.values()))
    show(
        "live tiles",
        speed_up=gmean(speed_ups),
        within_5_percent=np.mean(excess <= GOOD),
        mean_excess=excess.mean() - 1,
        seconds=seconds.mean(),
        by_program={name: np.round(found[:2], 2).tolist() for name, found in lives.items()},
    )


def layouts():
    found = {}
    with Stopwatch() as watch:
        for program in programs_in(["layouts"]):
            tuned = autotune(program.function, *program.example(), cache=False)
            found[program.name] = round(tuned.speed_up, 2)
    seconds = (watch.seconds + watch.compile_seconds) / len(found)
    show("live layouts", speed_up=gmean(list(found.values())), seconds=seconds, by_program=found)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiles(sys.argv[1], Path(scratch))
    layouts()
