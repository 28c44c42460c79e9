"""python -m benchmarks.tuning.generalisation CORPUS

Kendall tau on unseen measured programs. Each of the three folds has a seed of its own.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

from benchmarks.common import show
from benchmarks.ranking import winner
from benchmarks.ranking.winner_training import train_winner
from benchmarks.tuning.corpus import FOLDS, LAYOUT, defaults, write_fold
from skipnet.intervals import paired_interval
from tpu_perf.api import Ensemble, TrainSettings, load_recipe, train


def tau(scores, path):
    return float(np.nan_to_num(kendalltau(scores, np.load(path)["config_runtime"]).statistic))


def ours(settings, folder, name, test):
    train(settings, folder, folder / name)
    run = Ensemble.load(folder / name)
    return [tau(run.predict(path)["scores"], path) for path in test]


def one_fold(corpus, seed, folder):
    training, valid, test = write_fold(corpus, LAYOUT, seed, folder)
    paper = load_recipe(TrainSettings, "configs/paper_layout.toml")
    paper = replace(paper, collection=(LAYOUT,), loop=replace(paper.loop, seed=seed))
    model, _ = train_winner(training, valid, rate=1e-3, steps_per_check=100, seed=seed)
    arrays = [np.load(path) for path in test]
    constrained = [(x["node_config_feat"][..., ::6] >= 0).sum((1, 2)) for x in arrays]
    return {
        "ours": ours(defaults(LAYOUT, seed), folder, "ours", test),
        "paper": ours(paper, folder, "paper", test),
        "winner": [
            tau(model.score(winner.load(path), bfloat16=winner.BFLOAT16), path) for path in test
        ],
        "count of constraints": list(map(tau, constrained, test)),
        "retest": [tau(x["retest_runtime"], path) for x, path in zip(arrays, test, strict=True)],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folds = [one_fold(sys.argv[1], seed, Path(scratch, str(seed))) for seed in range(FOLDS)]
    taus = {name: np.concatenate([fold[name] for fold in folds]) for name in folds[0]}
    for name, found in taus.items():
        by_seed = [float(np.mean(fold[name])) for fold in folds]
        ahead = paired_interval(np.mean, taus["ours"], found)
        show(name, tau=found.mean(), by_seed=by_seed, ours_less_this=ahead)
