"""The networks. Each trains on three programs, and a fourth chooses its checkpoint."""

import copy
import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from scipy.stats import kendalltau

from benchmarks.unseen.programs import COLLECTION, data_folder
from tpu_perf.api import LoopSettings, TrainSettings, load_recipe, train
from tpu_perf.data.folds import held_out_programs


class Budget(NamedTuple):
    """Of the paper's model and the winner, whose steps cost far more than ours."""

    steps: int
    checks: int
    graphs_per_step: int
    node_configs: int
    """The winner's step takes 128 configs, or as many as keep nodes x configs below this."""
    configs_scored: int | None


def budget():
    """On an accelerator they get as many steps as ours. On two cores that would take a day."""
    if jax.default_backend() == "cpu":
        return Budget(100, 3, 1, 20_000, 512)
    return Budget(1000, 20, 4, 1_000_000, None)


def train_ours(programs, folder, seed):
    """With the defaults of `python -m tpu_perf.train`."""
    settings = TrainSettings(collection=(COLLECTION,), loop=LoopSettings(seed=seed))
    return train(settings, data_folder(folder, programs), folder / f"ours-{seed}")["run"]


def train_paper(programs, folder, seed):
    recipe = load_recipe(TrainSettings, "configs/paper_layout.toml")
    loop = replace(recipe.loop, seed=seed, steps=budget().steps, validations=budget().checks)
    settings = replace(
        recipe, collection=(COLLECTION,), graphs_per_step=budget().graphs_per_step, loop=loop
    )
    return train(settings, data_folder(folder, programs), folder / f"paper-{seed}")["run"]


@functools.cache
def _winner_graph(path, merge_duplicates):
    from benchmarks.ranking import winner

    return winner.load(path, merge_duplicates)


def train_winner(programs, seed):
    """Returns a scorer. Configs beyond the budget get NaN."""
    import torch

    from benchmarks.ranking import winner

    def scores(model, program, count):
        sample = np.random.default_rng(0).permutation(len(program.rows))[:count]
        graph = _winner_graph(program.path, False)
        graph = graph._replace(configs=graph.configs[program.rows[sample]])
        found = np.full(len(program.rows), np.nan)
        found[sample] = model.score(graph, batch_of(graph), winner.BFLOAT16)
        return found

    def batch_of(graph):
        return int(np.clip(budget().node_configs // len(graph.opcodes), 8, winner.BATCH))

    (name,) = held_out_programs([program.graph.name for program in programs], len(programs), 0)
    (valid,) = [program for program in programs if program.graph.name == name]
    graphs = [_winner_graph(p.path, True) for p in programs if p is not valid]
    torch.manual_seed(seed)
    rng, model, checks = np.random.default_rng(seed), winner.Winner(graphs), []
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for _ in range(budget().checks):
        for _ in range(budget().steps // budget().checks):
            optimiser.zero_grad()
            graph = graphs[rng.integers(len(graphs))]
            model.loss(graph, rng, winner.BFLOAT16, batch_of(graph)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
        tau = kendalltau(
            scores(model, valid, budget().configs_scored or 1024), valid.seconds, nan_policy="omit"
        ).statistic
        checks.append((np.nan_to_num(tau), copy.deepcopy(model)))
    best = max(checks, key=lambda check: check[0])[1]
    return lambda program: scores(best, program, budget().configs_scored)
