"""One optimiser step: data parallel, or accumulated beside frozen, sharded weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from runkit.distributed.devices import DATA_AXIS, MODEL_AXIS, joined
from runkit.settings import LoopSettings

type Params = Any
type Batch = Any
type Scalar = Float[Array, ""]
type Loss = Callable[[Params, Batch], Scalar]

WARM_UP = 0.02
MAX_GRADIENT_NORM = 1.0


class TrainState(NamedTuple):
    step: Int[Array | np.ndarray, ""]
    params: Params
    average: Params
    moments: optax.OptState


class Schedule(NamedTuple):
    """As arguments, these let one program serve every budget and every learning rate."""

    progress: Any = np.float32(0)
    """The finished fraction of the run."""
    peak_rate: Any = np.float32(LoopSettings.learning_rate)


type Step = Callable[[TrainState, Batch, Schedule], tuple[TrainState, Scalar]]


def initial_state(params: Params, settings: LoopSettings) -> TrainState:
    """Its zeros are made on the host, which needs no program."""
    shapes = jax.eval_shape(_adamw_direction(settings).init, params)
    moments = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return TrainState(np.zeros((), np.int32), params, params, moments)


def compiled_step(
    loss: Callable[..., Scalar], frozen: Any, settings: LoopSettings, mesh: Mesh
) -> Step:
    """Takes this host's share of a batch. With `frozen` weights, it accumulates."""
    if frozen is None:
        step = data_parallel(device_step(loss, settings, mesh.axis_names), mesh)
        split = PartitionSpec(mesh.axis_names)
    else:
        step = partial(accumulating_step(loss, settings, mesh), joined(frozen, mesh))
        split = PartitionSpec(None, _batch_axes(mesh))
    return lambda state, batch, schedule: step(state, joined(batch, mesh, split), schedule)


def device_step(loss: Loss, settings: LoopSettings, axes: Sequence[str] = (DATA_AXIS,)) -> Step:
    """One device's step, for `shard_map` or `pmap` over `axes`. `loss` is a mean over its rows."""

    def step(state: TrainState, batch: Batch, schedule: Schedule) -> tuple[TrainState, Scalar]:
        value, gradients = jax.lax.pmean(jax.value_and_grad(loss)(state.params, batch), axes)
        return _updated(state, gradients, schedule, settings), _checked_loss(value, gradients)

    return step


def data_parallel(step: Step, mesh: Mesh) -> Any:
    """Compile `step` with the state on every device and the batch's leading axis split."""
    specs = (PartitionSpec(), PartitionSpec(mesh.axis_names), PartitionSpec())
    # Without the check, gradients stay per device until the step's own pmean, as under pmap.
    sharded = jax.shard_map(
        step, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(sharded, in_shardings=shardings, donate_argnums=0)


def accumulating_step(loss: Callable[..., Scalar], settings: LoopSettings, mesh: Any) -> Any:
    """A step that takes frozen weights first, sharded however the caller placed them.

    `loss(params, frozen, part, progress)` is averaged over the batch's leading axis, one part
    at a time. The next axis is split over every axis of the mesh but the model's.
    """
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], [_batch_axes(mesh)]))

    def step(frozen: Any, state: TrainState, batch: Batch, schedule: Schedule) -> tuple:
        def add(total: Any, part: Batch) -> tuple[Any, None]:
            part = jax.lax.with_sharding_constraint(part, split)
            found = jax.value_and_grad(loss)(state.params, frozen, part, schedule.progress)
            return optax.tree.add(total, found), None

        zeros = optax.tree.zeros_like((schedule.progress, state.params))
        total, _ = jax.lax.scan(add, zeros, batch)
        value, gradients = optax.tree.scale(1 / len(jax.tree.leaves(batch)[0]), total)
        state = _updated(state, gradients, schedule, settings)
        return jax.lax.with_sharding_constraint(state, whole), _checked_loss(value, gradients)

    return jax.jit(step, donate_argnums=1)


def _batch_axes(mesh: Mesh) -> tuple[str, ...]:
    return tuple(axis for axis in mesh.axis_names if axis != MODEL_AXIS)


def _checked_loss(loss: Scalar, gradients: Params) -> Scalar:
    """A finite loss can have NaN gradients, and the weights that they spoil must not be saved."""
    return jnp.where(jnp.isfinite(optax.tree.norm(gradients)), loss, jnp.nan)


def _updated(
    state: TrainState, gradients: Params, schedule: Schedule, settings: LoopSettings
) -> TrainState:
    updates, moments = _adamw_direction(settings).update(gradients, state.moments, state.params)
    rate = schedule.peak_rate * _warm_up_cosine(schedule.progress)
    params = optax.apply_updates(state.params, optax.tree.scale(-rate, updates))
    # A young average would mostly remember the random initial weights.
    decay = jnp.minimum(settings.average_decay, state.step / (state.step + 10))
    average = optax.incremental_update(params, state.average, 1 - decay)
    return TrainState(state.step + 1, params, average, moments)


def _adamw_direction(settings: LoopSettings) -> optax.GradientTransformation:
    matrices = partial(jax.tree.map, lambda p: p.ndim > 1)
    return optax.chain(
        optax.clip_by_global_norm(MAX_GRADIENT_NORM),
        optax.scale_by_adam(b2=0.99, eps=1e-6),
        optax.add_decayed_weights(settings.weight_decay, mask=matrices),
    )


def _warm_up_cosine(progress: Scalar) -> Scalar:
    return jnp.clip(progress / WARM_UP, 0.05, 1) * (1 + jnp.cos(jnp.pi * progress)) / 2
