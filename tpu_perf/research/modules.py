"""Trains a researcher's own Flax module in our loop, and scores files with it."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from runkit.cli.console import progress_bar
from runkit.distributed import hosts
from runkit.distributed.devices import data_mesh
from runkit.errors import UserError
from runkit.loop import Task, fit
from runkit.settings import LoopSettings, as_plain, checked, defaults_of
from runkit.storage.paths import local_path
from runkit.storage.rundir import RunDirectory
from tpu_perf.data.collection import Split, kind_of
from tpu_perf.data.dataset import Dataset
from tpu_perf.data.graph import Graph
from tpu_perf.data.prepared import PreparedGraph
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.data.source import find_files
from tpu_perf.jobs.report import GraphResult, overall, report
from tpu_perf.jobs.scorer import Scores
from tpu_perf.jobs.training.run import MIN_STEPS, digest_of
from tpu_perf.jobs.training.validation import result_of, with_reliable_labels
from tpu_perf.ranking.kaggle_csv import sample_id
from tpu_perf.ranking.losses import Labels, graph_loss
from tpu_perf.research.graphs import as_graphs_tuple, check_batch_shape, draw_batch, padded
from tpu_perf.results import Training

SYSTEM = "tpu_perf.research"

type GraphLoss = Callable[[Float[Array, " configs"], Labels], Float[Array, ""]]


def listmle(scores: Float[Array, " configs"], labels: Labels) -> Float[Array, ""]:
    """The loss that our own rankers use, on scores standardised within the graph."""
    return graph_loss("listmle", scores, labels, sharpness=jnp.float32(3))


@hosts.together()
def train_module(
    module: nnx.Module,
    collection: str,
    data: str | Path | None = None,
    out: str | Path = "runs/module",
    *,
    loss: GraphLoss = listmle,
    loop: LoopSettings = LoopSettings(),
    graphs: int = 4,
    configs: int = 32,
    extend: bool = False,
) -> Training:
    """Train or resume a module, and leave in it the weights that validated best.

    Args:
        module: Takes a padded batch as `graph_batches` gives them, and returns scores of shape
            (graphs, configs), lower being faster. It may have dropout, but no batch statistics.
        collection: Such as "layout:xla:default".
        data: The folder of TPUGraphs files. By default they are downloaded.
        out: The run directory. To load a finished run, repeat the call with a new module.
        loss: Of one graph's scores and labels. Real configs come before padding.
        loop: The optimiser and the length of the run; by default 1,000 steps.
        graphs: The graphs in a step, rounded up to a multiple of the device count.
        configs: The configs of each graph in a step.
        extend: Go on with the run in `out` until the larger limit in `loop`.

    Returns:
        Metrics on up to 1,024 distinct configs of each validation graph.

    Raises:
        UserError: If the module's scores have the wrong shape, or `out` holds a different run.
    """
    check_batch_shape(graphs, configs)
    loop = checked(loop)
    if nnx.state(module, nnx.BatchStat):
        raise UserError("the loop keeps no batch statistics; use LayerNorm in place of BatchNorm")
    dataset, mesh = Dataset.load([collection], data).with_validation(), data_mesh()
    devices = mesh.size * hosts.count()
    structure, *states = nnx.split(module, nnx.Param, nnx.RngKey, ...)
    params, keys, fixed = map(nnx.to_pure_dict, states)
    params = jax.device_get(params)

    def batch(step: int) -> tuple[jraph.GraphsTuple, np.ndarray]:
        """One padded batch for each device, and a seed for its dropout."""
        rng = np.random.default_rng([loop.seed, step])
        size = -(-graphs // devices)
        parts = padded([draw_batch(dataset.train, size, configs, rng) for _ in range(devices)])
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *parts[hosts.share(devices)])
        return stacked, rng.integers(1 << 31, size=devices, dtype=np.uint32)[hosts.share(devices)]

    def batch_loss(params: Any, batch: tuple[jraph.GraphsTuple, Array]) -> Float[Array, ""]:
        own, seed = jax.tree.map(lambda leaf: leaf[0], batch)
        fresh_keys = jax.tree.map(lambda key: jax.random.fold_in(key, seed), keys)
        model = nnx.merge(structure, params, fresh_keys, fixed)
        model.train()
        scores = _checked_scores(model, own)
        labels = Labels(*(own.globals[name][:-1] for name in Labels._fields))
        return jax.vmap(loss)(scores[:-1], labels).mean()

    def results(params: Any, prepared: Iterable[PreparedGraph]) -> list[GraphResult]:
        nnx.update(module, params)
        found = []
        for graph in prepared:
            block = graph.block(0)
            scores = _scores(module, graph.graph(), block.values, configs)
            found.append(result_of(graph, [(block, [scores])], gives_seconds=False))
        return found

    reliable = with_reliable_labels(dataset.valid)
    task = Task(
        title=f"{type(module).__name__} on {collection}" + " (simulated)" * dataset.simulated,
        params=params,
        loss=batch_loss,
        batch=batch,
        validate=lambda params: overall(results(params, reliable or dataset.valid)),
        merit=lambda metrics: metrics["kendall_tau"] if reliable else None,
    )
    # An edit to the module or the loss must not be answered with the old run's figures.
    program = jax.jit(batch_loss).lower(params, batch(0)).as_text()
    description = {
        "settings": {"collection": collection, "loop": as_plain(loop)},
        "module_and_loss": hashlib.sha256(program.encode()).hexdigest()[:16],
        "initial_weights": digest_of(params),
        "data": dataset.fingerprint,
    }
    if loop.steps is None and loop.max_minutes is None:
        loop = replace(loop, steps=MIN_STEPS)

    def trained() -> Training:
        outcome = fit(task, loop, run, mesh)
        metrics = report(results(run.best_params(params), dataset.valid))
        return cast(Training, {**metrics, **outcome, "simulated": dataset.simulated})

    path, defaults = local_path(out), {"settings": {"loop": defaults_of(LoopSettings)}}
    with RunDirectory.claim(path, SYSTEM, description, defaults=defaults, extend=extend) as run:
        summary = run.once(trained)
        nnx.update(module, jax.device_put(run.best_params(params)))
    return summary | {"run": str(path)}


def score_split(
    module: nnx.Module,
    collection: str,
    data: str | Path | None = None,
    split: Split = "valid",
    *,
    configs: int = 32,
) -> dict[str, Scores]:
    """Score every row of every file in a split.

    Args:
        module: As for `train_module`.
        collection: Such as "layout:xla:default".
        data: The folder of TPUGraphs files. By default they are downloaded.
        split: It needs no labels.
        configs: How many the module sees at a time.

    Returns:
        An array for each Kaggle ID: the `scores` of `evaluate`, `analyse` and `submit`.

    Raises:
        UserError: If the split is missing, or the module's scores have the wrong shape.
    """
    check_batch_shape(1, configs)
    scores = {}
    for path in progress_bar(find_files(data, collection, [split])[0], desc=f"scoring {split}"):
        graph, rows = read_npz(path, kind_of(collection))
        scores[sample_id(collection, graph.name)] = _scores(module, graph, rows.values, configs)
    return scores


def _scores(module: nnx.Module, graph: Graph, configs: np.ndarray, length: int) -> Scores:
    model = nnx.clone(module)
    model.eval()
    parts = np.split(configs, range(length, len(configs), length))
    batches = (padded([as_graphs_tuple(graph, part, length)])[0] for part in parts)
    scores = [np.asarray(_compiled_scores(model, batch), float)[0] for batch in batches]
    return np.concatenate(scores)[: len(configs)]


def _checked_scores(model: Any, batch: jraph.GraphsTuple) -> Float[Array, "graphs configs"]:
    scores, wanted = model(batch), batch.globals["is_config"].shape
    if scores.shape != wanted:
        raise UserError(f"the module returns shape {scores.shape}; (graphs, configs) is {wanted}")
    return scores


_compiled_scores = nnx.jit(_checked_scores)
