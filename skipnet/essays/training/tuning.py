"""Trains the dense head through the shared loop, with the network or on its frozen vectors."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from runkit import backend
from runkit.distributed import hosts
from runkit.loop import Task, fit
from runkit.settings import LoopSettings
from runkit.storage.rundir import RunDirectory
from runkit.training.epochs import shuffled
from skipnet.essays.heads.dense import DenseHead
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.model.encoder import Encoder, pooled
from skipnet.essays.model.windows import Packed, Rows
from skipnet.transformer.layers.dropout import Dropout, dropout, no_dropout
from skipnet.transformer.tuning import Tuned, arrays_named, holding, trainable_linear

VALIDATION_ITEMS, VALIDATIONS = 32, 5
_TRAINED = {"lora": r"blocks\.\d+\.\w+\.(up|down)", "full": ".*"}


class Batch(NamedTuple):
    """Packed rows or frozen vectors, with a target for each slot."""

    inputs: Rows | Float[Array, "items 1 width"]
    targets: Float[Array, "items slots columns"]
    weights: Float[Array, "items slots columns"]

    @classmethod
    def of(cls, inputs: Packed | np.ndarray, targets: np.ndarray) -> "Batch":
        """Each window learns its essay's target, so that no batch has to hold an essay whole."""
        if isinstance(inputs, Packed):
            held, targets, shares = inputs.rows, targets[inputs.essays], inputs.shares[..., None]
        else:
            held, targets, shares = inputs[:, None], targets[:, None], 1  # type: ignore[assignment]
        weights = ~np.isnan(targets) * shares
        weights = weights * len(weights) / max(weights.sum(), 1e-9)
        return cls(held, np.nan_to_num(targets).astype(np.float32), weights.astype(np.float32))  # type: ignore[arg-type]

    def take(self, items: np.ndarray) -> "Batch":
        return jax.tree.map(lambda x: x[items], self)


class Network(NamedTuple):
    encoder: Encoder | None
    head: DenseHead


def trainable(backbone: Backbone, columns: int) -> tuple[Network, Tuned]:
    """The network, and those of its weights that are trained."""
    settings, head = backbone.settings, DenseHead.of(backbone, columns, {})
    params = arrays_named(".*", {"head": head})
    if settings.tuning == "frozen":
        return Network(None, head), params
    choices: dict[str, Any] = {"precision": None, "rank": settings.rank, "seed": settings.seed}
    tuning = settings.tuning or "lora"
    make_linear = partial(trainable_linear, tuning=tuning, **choices)
    encoder = Encoder.load(backbone.folder, make_linear, backbone.mesh)
    return Network(encoder, head), params | arrays_named(_TRAINED[tuning], encoder)


def squared_error(
    backbone: Backbone,
    tuned: Tuned,
    network: Network,
    batch: tuple[Batch, Int[Array, " items"] | None],
    progress: Array | None = None,
) -> Array:
    """Averaged over the routes, so that the fast one is trained too. Dropout needs the seeds."""
    (inputs, targets, weights), seeds = batch
    if isinstance(inputs, Rows):
        drop: Dropout = no_dropout
        if seeds is not None and (rate := backbone.settings.dropout):
            drop = dropout(rate, jax.random.key(seeds[0]))
        states = holding(network.encoder, tuned).states(inputs, backbone.routes, drop)  # type: ignore[union-attr]
        inputs = jnp.stack([pooled(x, inputs, backbone.pooling) for x in states])
    errors = jnp.square(holding({"head": network.head}, tuned)["head"](inputs) - targets)
    return (weights * errors).sum((-2, -1)).mean()


def tune(
    backbone: Backbone,
    train: Batch,
    validation: Batch,
    essays: int,
    minutes: float | None,
    run: RunDirectory,
) -> Mapping[str, Any]:
    """Trains in `run`, from its last checkpoint. `essays` is how many essays `train` holds."""
    settings, mesh, items = backbone.settings, backbone.mesh, len(train.targets)
    network, params = trainable(backbone, train.targets.shape[-1])
    devices = mesh.size * hosts.count()
    per_device = max(1, round(settings.batch_size * items / essays / devices))
    most = backend.current().encoder_training_tokens // backbone.window
    at_once = per_device if network.encoder is None else min(per_device, max(1, most))
    shape = round(per_device / at_once), at_once * devices
    share = hosts.share(shape[1])
    places = np.arange(math.prod(shape)).reshape(shape)[:, share]

    def batch(step: int) -> tuple[Batch, np.ndarray]:
        counted = np.ravel(step * math.prod(shape) + places).tolist()
        chosen = [shuffled(items, settings.seed, place) for place in counted]
        seeds = np.random.default_rng([settings.seed, step]).integers(2**31, size=shape)
        return train.take(np.reshape(chosen, places.shape)), seeds[:, share].astype(np.int32)

    loss = partial(squared_error, backbone)
    measure = jax.jit(loss)
    last = len(validation.targets) - 1
    sample = np.unique(np.linspace(0, last, VALIDATION_ITEMS * devices, dtype=int))

    def validate(tuned: Tuned) -> dict[str, float]:
        parts = np.resize(sample, (max(1, len(sample) // shape[1]), shape[1]))
        losses = [measure(tuned, network, (validation.take(part), None)) for part in parts]
        return {"loss": float(np.mean(losses))}

    loop = LoopSettings(
        seed=settings.seed,
        steps=math.ceil(settings.epochs * items / math.prod(shape)),
        max_minutes=minutes,
        learning_rate=settings.learning_rate,
        weight_decay=0,
        average_decay=0,
        validations=VALIDATIONS,
    )
    # The sample is too small to rank weights by, so the last are kept.
    task = Task("essays", params, loss, batch, validate, lambda _: None, frozen=network)
    return fit(task, loop, run, mesh)
