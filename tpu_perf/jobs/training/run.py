"""Trains a ranker into a run directory."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from runkit.cli.console import say
from runkit.distributed import hosts
from runkit.distributed.devices import data_mesh
from runkit.errors import UserError
from runkit.loop import Task, fit
from runkit.settings import as_plain, checked, defaults_of
from runkit.storage.paths import local_path
from runkit.storage.rundir import RunDirectory
from tpu_perf.data.collection import kind_of, slug
from tpu_perf.data.dataset import Dataset
from tpu_perf.jobs.scorer import Scorer
from tpu_perf.jobs.scoring import SYSTEM, Ranker, trust_in
from tpu_perf.jobs.training.batches import Batches
from tpu_perf.jobs.training.defaults import with_batch_shape, with_model
from tpu_perf.jobs.training.objective import batch_loss
from tpu_perf.jobs.training.validation import Validation
from tpu_perf.model.grouped.table import Trust, default_trust
from tpu_perf.model.network import Network, trainable
from tpu_perf.ranking.metrics import mean_metrics
from tpu_perf.results import Metrics, Training
from tpu_perf.settings import TrainSettings

MIN_STEPS = 1000
"""With no limit given, a run lasts one epoch or this many steps, whichever is longer."""
TRUSTS = 0, 0.125, 0.25, 0.5, 1
PROGRAMS_TO_CHOOSE_TRUST = 5
TAU_NOISE = 0.005
"""Tau on a sample of 1,024 configs moves by this much between equally good weights."""


@hosts.together()
def train(
    settings: TrainSettings,
    data: str | Path | None = None,
    out: str | Path | None = None,
    *,
    extend: bool = False,
) -> Training:
    """Train a ranker, or resume its run.

    Args:
        settings: What to train, and for how long.
        data: The folder of TPUGraphs files. By default they are downloaded.
        out: The run directory. A finished run is returned as it is.
        extend: Go on with the run in `out` until the larger `steps` or `max_minutes` given.

    Returns:
        The metrics of the best weights on the validation split, and the path of the `run`.

    Raises:
        UserError: If a setting or a file is bad, or `out` holds a different run.
    """
    settings = with_batch_shape(checked(settings))
    path = local_path(out or Path("runs") / "+".join(map(slug, settings.collection)))
    start = _starting_run(settings)
    settings = with_model(settings, start, path)
    dataset = Dataset.load(settings.collection, data)
    train_run = partial(_train_run, start=start, extend=extend)
    if settings.folds is None:
        return train_run(settings, dataset.with_validation(), path)
    if settings.fold is not None:
        return train_run(settings, dataset.fold(settings.folds, settings.fold), path)

    if path.exists() and not all(entry.name.startswith("fold-") for entry in path.iterdir()):
        raise UserError(f"{path}: holds other files; choose a new or empty --out for the folds")
    folds = [
        train_run(replace(settings, fold=n), dataset.fold(settings.folds, n), path / f"fold-{n}")
        for n in range(settings.folds)
    ]
    collections: dict[str, Metrics] = {
        name: mean_metrics(
            [fold["collections"][name] for fold in folds if name in fold["collections"]]
        )
        for name in settings.collection
    }
    result: Training = {**mean_metrics([*collections.values()]), "collections": collections}
    return result | {"folds": folds, "run": str(path), "simulated": folds[0]["simulated"]}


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
    settings: TrainSettings, dataset: Dataset, path: Path, start: Ranker | None, extend: bool
) -> Training:
    simulated = dataset.simulated or bool(start and start.run.description["simulated"])
    description = {
        "settings": as_plain(replace(settings, init_from=None)),
        "data": dataset.fingerprint,
        "initial_weights": digest_of(start.params) if start else None,
        "held_out": dataset.held_out,
        "simulated": simulated,
    }
    defaults = {"settings": defaults_of(TrainSettings)}
    with RunDirectory.claim(path, SYSTEM, description, defaults=defaults, extend=extend) as run:
        summary = run.once(lambda: _fit(settings, dataset, start, run) | {"simulated": simulated})
    return summary | {"run": str(path)}


def _fit(
    settings: TrainSettings, dataset: Dataset, start: Ranker | None, run: RunDirectory
) -> Training:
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
    programs = set(start.trust.trained_on if start else ())
    programs |= {encoder.program for encoder in batches.encoders if network.is_grouped}
    trusts = _trusts(settings, programs, validation.programs - programs)

    def validate(params: Any) -> Mapping[str, Any]:
        if not network.is_grouped:
            return validation.on_sample(params["network"], Trust())
        trust = validation.best_trust(params["network"], trusts, programs)
        return {**validation.on_sample(params["network"], Trust(trust, programs)), "trust": trust}

    task = Task(
        title=" + ".join(settings.collection) + " (simulated)" * run.description["simulated"],
        params=trainable(start.params if start else network.initial_params),
        loss=batch_loss(network, settings.loss),
        batch=batches,
        validate=validate,
        merit=validation.score,
        merit_noise=TAU_NOISE if network.is_grouped and settings.loss != "mse" else 0,
        metadata={"programs": sorted(programs)} if network.is_grouped else {},
    )
    outcome = cast(Training, fit(task, loop, run, mesh))
    best = jax.device_put(run.best_params(task.params)["network"])
    trust = trust_in(run.best_record() or {})
    metrics = hosts.on_leader(validation.in_full)(best, trust)
    if network.is_grouped:
        outcome["trust"] = trust.on_new_programs
    epochs = outcome["steps"] / batches.steps_per_epoch
    return {**metrics, **outcome, "epochs": epochs, "buckets": len(batches.shapes)}


def _trusts(settings: TrainSettings, trained_on: set[str], new: set[str]) -> Sequence[float]:
    """Those that validation chooses among. A few programs would choose by chance."""
    if settings.trust is not None:
        return [settings.trust]
    if settings.loss == "mse":
        return [1]  # The prior's costs are not in seconds.
    return TRUSTS if len(new) >= PROGRAMS_TO_CHOOSE_TRUST else [default_trust(len(trained_on))]


def digest_of(params: Any) -> str:
    """A short hash of the weights' values."""
    leaves = jax.tree.leaves(params)
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()[:16]
