"""Kendall's tau on each of five real programs, when it is left out of training.

Arguments choose among: rules, trees, paper, winner, ours. By default, all run.
"""

import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import jax
import numpy as np
from scipy.stats import kendalltau

from benchmarks.unseen import networks, rules
from benchmarks.unseen.programs import FILES, RANDOM_ALEXNET, Program
from benchmarks.unseen.trees import train_trees
from runkit.text_table import table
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


def main(folder, chosen):
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    programs = {name: Program.load(path) for name, path in FILES.items()}
    random_alexnet = Program.load(RANDOM_ALEXNET)
    found, on_random, minutes = defaultdict(list), defaultdict(list), {}
    for method in chosen:
        began = time.perf_counter()
        for name, left_out in programs.items():
            others = [program for program in programs.values() if program is not left_out]
            for seed in SEEDS:
                for label, score in METHODS[method](others, folder / name, seed):
                    found[label].append(taus(score(left_out), left_out.seconds))
                    print(name, seed, label, found[label][-1].round(3), file=sys.stderr, flush=True)
                    if name == "alexnet":
                        tau = taus(score(random_alexnet), random_alexnet.seconds)[0]
                        on_random[label].append(tau)
        minutes[method] = (time.perf_counter() - began) / 60

    rows = {}
    for label, results in found.items():
        tied, untied = np.reshape(results, (len(programs), len(SEEDS), 2)).T
        rows[label] = dict(zip(programs, tied.mean(axis=0), strict=True)) | {
            "mean": tied.mean(),
            "seeds' range": np.ptp(tied.mean(axis=1)),
            "mean, no ties": untied.mean(),
            "alexnet/ (random)": np.mean(on_random[label]),
        }
    print(table(rows), table({"minutes": minutes}), sep="\n\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:] or METHODS)
