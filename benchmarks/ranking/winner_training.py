"""Trains the winner's architecture until its validation tau stops improving."""

import copy
import time

import numpy as np
import torch
from scipy.stats import kendalltau

from benchmarks.ranking import winner

PATIENCE = 4
"""Validations without a gain before the rate is cut; the third such wait ends the run."""
RATE_CUTS = 2


def mean_tau(model, graphs, bfloat16):
    taus = [kendalltau(model.score(g, bfloat16=bfloat16), g.runtimes).statistic for g in graphs]
    return float(np.mean(taus))


def train_winner(
    train_files, valid_files, *, rate, steps_per_check, bfloat16=winner.BFLOAT16, seed=0
):
    """The best model, and (seconds, tau) at each validation. The clock leaves out validation."""
    began = time.perf_counter()
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    graphs = [winner.load(path, merge_duplicates=True) for path in train_files]
    valid = [winner.load(path) for path in valid_files]
    model = winner.Winner(graphs)
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    curve, best, waited, cuts = [], None, 0, 0
    while cuts <= RATE_CUTS:
        for index in rng.integers(len(graphs), size=steps_per_check):
            optimiser.zero_grad()
            model.loss(graphs[index], rng, bfloat16).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
        paused = time.perf_counter()
        tau = mean_tau(model, valid, bfloat16)
        waited += 1
        if tau > max((earlier for _, earlier in curve), default=-1):
            best, waited = copy.deepcopy(model), 0
        curve.append((paused - began, tau))
        if waited == PATIENCE:
            waited, cuts = 0, cuts + 1
            optimiser.param_groups[0]["lr"] *= 0.3
        began += time.perf_counter() - paused
    return best, curve
