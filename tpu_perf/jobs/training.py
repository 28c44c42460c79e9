"""Trains a ranker into a run directory."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit import hosts
from runkit.console import say
from runkit.devices import data_mesh
from runkit.errors import UserError
from runkit.loop import Task, fit
from runkit.rundir import Record, RunDirectory
from runkit.settings import as_plain, checked
from tpu_perf.data.collection import COLLECTIONS, kind_of, slug
from tpu_perf.data.dataset import Dataset
from tpu_perf.jobs.batches import Batches
from tpu_perf.jobs.objective import batch_loss
from tpu_perf.jobs.scoring import SYSTEM, Ranker, Scorer
from tpu_perf.jobs.validation import Validation
from tpu_perf.model.network import Network, trainable
from tpu_perf.ranking.metrics import mean_metrics
from tpu_perf.settings import TrainSettings

BATCH_SHAPE = {"layout": (4, 1024), "tile": (32, 128)}
"""Default graphs per step and configs per graph."""
MIN_STEPS = 1000
"""With no limit given, a run lasts one epoch or this many steps, whichever is longer."""


@hosts.together()
def train(
    settings: TrainSettings, data: str | Path | None = None, out: str | Path | None = None
) -> Record:
    """Train or resume the run in `out`, and return its metrics on the validation split.

    With no `data`, the collection is downloaded. A finished run is returned as it is.
    """
    settings = _consistent(checked(settings))
    path = Path(out or Path("runs") / "+".join(map(slug, settings.collection)))
    start = _starting_run(settings)
    if start:
        settings = replace(settings, model=start.settings.model)
    dataset = Dataset.load(settings.collection, data)
    if settings.folds is None:
        return _train_run(settings, dataset.with_validation(), start, path)
    if settings.fold is not None:
        return _train_run(settings, dataset.fold(settings.folds, settings.fold), start, path)

    if path.exists() and not all(entry.name.startswith("fold-") for entry in path.iterdir()):
        raise UserError(f"{path}: holds other files; choose a new or empty --out for the folds")
    folds = [
        _train_run(
            replace(settings, fold=n), dataset.fold(settings.folds, n), start, path / f"fold-{n}"
        )
        for n in range(settings.folds)
    ]
    collections = {
        name: mean_metrics(
            [fold["collections"][name] for fold in folds if name in fold["collections"]]
        )
        for name in settings.collection
    }
    return mean_metrics(list(collections.values())) | {
        "collections": collections,
        "folds": folds,
        "run": str(path),
        "simulated": folds[0]["simulated"],
    }


def _consistent(settings: TrainSettings) -> TrainSettings:
    if not settings.collection:
        raise UserError(f"--collection is needed; choose from {', '.join(COLLECTIONS)}")
    if len(set(map(kind_of, settings.collection))) > 1:
        raise UserError("--collection mixes tile and layout; train a run for each kind")
    if settings.fold is not None and settings.fold >= (settings.folds or 0):
        raise UserError(f"--fold {settings.fold} needs --folds above it; folds count from 0")
    graphs, configs = BATCH_SHAPE[kind_of(settings.collection[0])]
    return replace(
        settings,
        collection=tuple(sorted(set(settings.collection))),
        graphs_per_step=settings.graphs_per_step or graphs,
        configs_per_graph=settings.configs_per_graph or configs,
    )


def _starting_run(settings: TrainSettings) -> Ranker | None:
    start = Ranker.load(settings.init_from) if settings.init_from else None
    if start and start.kind != kind_of(settings.collection[0]):
        raise UserError(
            f"{start.run.path}: a {start.kind} run cannot start {settings.collection[0]}"
        )
    if start and settings.folds and start.settings.folds != settings.folds:
        say(f"note: {start.run.path} may have trained on programs that these folds hold out")
    return start


def _train_run(
    settings: TrainSettings, dataset: Dataset, start: Ranker | None, path: Path
) -> Record:
    simulated = dataset.simulated or bool(start and start.run.description["simulated"])
    description = {
        "settings": as_plain(replace(settings, init_from=None)),
        "data": dataset.fingerprint,
        "initial_weights": _digest(start.params) if start else None,
        "held_out": dataset.held_out,
        "simulated": simulated,
    }
    with RunDirectory.claim(path, SYSTEM, description) as run:
        summary = run.summary()
        if summary is None:
            summary = _fit(settings, dataset, start, run) | {"simulated": simulated}
            run.finish(summary)
    return summary | {"run": str(path)}


def _fit(
    settings: TrainSettings, dataset: Dataset, start: Ranker | None, run: RunDirectory
) -> Record:
    assert settings.graphs_per_step and settings.configs_per_graph
    # One distinct config gives a ranking loss nothing to compare.
    graphs = [g for g in dataset.train if g.entry.configs > 1 or settings.loss == "mse"]
    if not graphs:
        say("note: no training graph has two distinct configs, so this run cannot learn to rank")
    mesh, loop = data_mesh(), settings.loop
    network = Network(kind_of(settings.collection[0]), settings.model, loop.seed)
    devices = mesh.size * hosts.count()
    batches = Batches(
        graphs or dataset.train,
        network,
        size=-(-settings.graphs_per_step // devices) * devices,
        length=settings.configs_per_graph,
        reuse=settings.reuse,
        seed=loop.seed,
    )
    if loop.steps is None and loop.max_minutes is None:
        loop = replace(loop, steps=max(MIN_STEPS, batches.steps_per_epoch) if graphs else 1)
    validation = Validation(dataset.valid, Scorer(network, batches.shapes), settings.loss == "mse")
    task = Task(
        title=" + ".join(settings.collection) + " (simulated)" * run.description["simulated"],
        params=trainable(start.params if start else network.initial_params),
        loss=batch_loss(network, settings.loss),
        batch=batches,
        validate=lambda params: validation.on_sample(params["network"]),
        merit=lambda metrics: (
            -metrics["runtime_error"] if settings.loss == "mse" else metrics["opa"]
        ),
        in_one_shape=batches.in_one_shape,
    )
    outcome = fit(task, loop, run, mesh)
    best = jax.device_put(run.best_params(task.params)["network"])
    epochs = outcome["steps"] / batches.steps_per_epoch
    metrics = hosts.on_leader(validation.in_full)(best)
    return metrics | outcome | {"epochs": epochs, "buckets": len(batches.shapes)}


def _digest(params: Any) -> str:
    leaves = jax.tree.leaves(params)
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()[:16]
