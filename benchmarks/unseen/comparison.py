"""Kendall's tau on each of five real programs, when it is left out of training."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
from scipy.stats import kendalltau

from benchmarks.unseen import networks, rules
from benchmarks.unseen.programs import FILES, RANDOM_ALEXNET, Program
from benchmarks.unseen.trees import train_trees
from runkit.cli.console import table
from tpu_perf.api import replay
from tpu_perf.jobs.scoring import Ranker
from tpu_perf.model.grouped.table import Trust

SEEDS = range(3)
MODES = {"graph alone": False, "frequencies": True}


def from_rules(programs, folder, seed):
    yield "rule: sum of -log frequency", rules.surprise
    yield "rule: outputs that differ from row 0", rules.changed_outputs
    yield "rule: options in under 3% of rows", rules.rare_options
    for mode, frequency in MODES.items():
        yield f"our prior, {mode}", partial(rules.prior, frequency=frequency)
        yield (
            f"our prior with copies, {mode}",
            partial(rules.prior_with_copies, frequency=frequency),
        )


def from_trees(programs, folder, seed):
    for mode, frequency in MODES.items():
        yield f"trees, {mode}", train_trees(programs, frequency, seed)


def from_paper(programs, folder, seed):
    ranker = Ranker.load(networks.train_paper(programs, folder, seed))
    yield "the paper's model", lambda program: ranker.score(program.graph, program.configs)


def from_winner(programs, folder, seed):
    yield "the winner's architecture", networks.train_winner(programs, seed)


def from_ours(programs, folder, seed):
    ranker = Ranker.load(run := networks.train_ours(programs, folder, seed))

    def scores(program, frequency, trust):
        encoder = ranker.scorer.network.encoder(program.graph, frequency)
        return ranker.scorer.score(ranker.params, trust, encoder, program.configs)

    def replayed(program, count, frequency):
        result = replay(run, program.path, count, graph_only=not frequency, seed=seed)
        return np.array(result["scores"])[program.rows]

    for mode, frequency in MODES.items():
        yield f"ours, {mode}", partial(scores, frequency=frequency, trust=ranker.trust)
        yield f"ours with --trust 1, {mode}", partial(scores, frequency=frequency, trust=Trust(1))
        for count in (64, 256):
            yield f"ours after {count}, {mode}", partial(replayed, count=count, frequency=frequency)


METHODS = {
    "rules": from_rules,
    "trees": from_trees,
    "paper": from_paper,
    "winner": from_winner,
    "ours": from_ours,
}


def taus(scores, seconds):
    """Tau-b, and tau once tied scores are put in a random order, as a submission must."""
    scored = ~np.isnan(scores)
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(scored))
    untied = np.argsort(np.argsort(scores[shuffled], kind="stable"))
    return np.nan_to_num([kendalltau(x, seconds[shuffled])[0] for x in (scores[shuffled], untied)])


def left_out(name, method, folder):
    """By label: each seed's taus on the program, and on `alexnet/` if it is AlexNet."""
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    programs = {key: Program.load(path) for key, path in FILES.items()}
    own, random_alexnet = programs.pop(name), Program.load(RANDOM_ALEXNET)
    found, on_random = defaultdict(list), defaultdict(list)
    for seed in SEEDS:
        for label, score in METHODS[method](list(programs.values()), folder / name, seed):
            found[label].append(taus(score(own), own.seconds))
            print(name, seed, label, found[label][-1].round(3), file=sys.stderr, flush=True)
            if name == "alexnet":
                on_random[label].append(taus(score(random_alexnet), random_alexnet.seconds)[0])
    return found, on_random


def main(methods: tuple[str, ...] = tuple(METHODS), parallel: bool = False):
    """
    Args:
        methods: Among rules, trees, paper, winner and ours.
        parallel: Leave out each program in a process of its own, for a machine of many cores.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU.
    found, on_random, minutes = defaultdict(list), {}, {}
    workers = ProcessPoolExecutor(len(FILES), multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as scratch, workers:
        for method in methods:
            began, job = time.perf_counter(), partial(left_out, method=method, folder=Path(scratch))
            for own, of_random in (workers.map if parallel else map)(job, FILES):
                on_random |= of_random
                for label, results in own.items():
                    found[label] += results
            minutes[method] = (time.perf_counter() - began) / 60

    rows = {}
    for label, results in found.items():
        tied, untied = np.reshape(results, (len(FILES), len(SEEDS), 2)).T
        rows[label] = dict(zip(FILES, tied.mean(axis=0), strict=True)) | {
            "mean": tied.mean(),
            "seeds' range": np.ptp(tied.mean(axis=1)),
            "mean, no ties": untied.mean(),
            "alexnet/ (random)": np.mean(on_random[label]),
        }
    print(table(rows), table({"minutes": minutes}), sep="\n\n")
