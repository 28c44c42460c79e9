"""Gradient descent on a network: fine-tuning, distillation, and either one under quantisation."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from runkit import backend
from runkit.distributed import hosts
from runkit.distributed.devices import data_mesh
from runkit.loop import Task, fit
from runkit.prefetch import prefetch
from runkit.settings import LoopSettings
from runkit.storage.rundir import RunDirectory
from runkit.training.epochs import shuffled
from skipnet.vision.card import Preprocessing
from skipnet.vision.data.images import Batch, Images
from skipnet.vision.data.transforms import random_crop
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import HEAD, STEM
from skipnet.vision.model.losses import class_map_loss, distillation_loss
from skipnet.vision.model.network import ConvNet, Maps
from skipnet.vision.model.operators import response
from skipnet.vision.model.quantiser import Quantisation, fake_quantised
from skipnet.vision.quantisation.calibration import observe

LABEL_SMOOTHING = 0.05
MAP_WEIGHT = 2.0
PRECONDITIONER_IMAGES = 32
STEPS_PER_LOG = 100


class Delta(NamedTuple):
    """What is trained for one convolution, in the units of its `Preconditioner`."""

    weight: Array
    bias: Array
    gain: Array


type Deltas = dict[str, Delta]


class Preconditioner(NamedTuple):
    """Folding batch norm leaves filters of very different sizes, and inputs far from zero mean.

    In these units one learning rate suits every filter, and a change of weights moves no mean.
    """

    weight_unit: Array
    bias_unit: Array
    input_mean: Array


class Frozen(NamedTuple):
    network: ConvNet
    units: dict[str, Preconditioner]
    quantisation: Quantisation | None
    teacher: ConvNet | None


@dataclass(frozen=True)
class Objective:
    """The weights of a loss's terms. What the labels leave goes to distillation."""

    preprocessing: Preprocessing
    labels: float
    rounding: float = 0
    sparsity: float = 0

    def __call__(
        self, deltas: Deltas, frozen: Frozen, part: tuple[Batch, Array], progress: Array
    ) -> Array:
        pixels, labels = part
        images, network = self.preprocessing.standardised(pixels), with_deltas(frozen, deltas)
        maps = _class_maps(network, frozen.quantisation, images)
        logits = maps.mean((1, 2))
        targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), LABEL_SMOOTHING)
        loss = self.labels * optax.softmax_cross_entropy(logits, targets).mean()
        if frozen.teacher is not None:
            wanted = _class_maps(frozen.teacher, None, images)
            of_logits = distillation_loss(wanted.mean((1, 2)), logits)
            loss += (1 - self.labels) * (of_logits + MAP_WEIGHT * class_map_loss(wanted, maps))
        penalty = jnp.zeros(())
        # Early on, weights must be free to cross from one integer to the next.
        if frozen.quantisation is not None and self.rounding:
            penalty += self.rounding * progress * rounding_error(network, frozen.quantisation)
        if self.sparsity:
            penalty += self.sparsity * (1 - progress) * group_lasso(network, frozen.units)
        # The log shows the loss alone, which the penalties' schedules would swamp.
        return loss + (penalty - jax.lax.stop_gradient(penalty))


def train(
    model: Model,
    teacher: ConvNet | None,
    images: Images,
    objective: Objective,
    loop: LoopSettings,
    batch_size: int,
    spared: Container[str],
    directory: RunDirectory,
) -> Model:
    """Trains under the model's quantisation, if it has one. The stem and `spared` stay fixed."""
    mesh, choices = data_mesh(), backend.current()
    units = preconditioners(model, images.sample(PRECONDITIONER_IMAGES, loop.seed))
    frozen = jax.device_put(Frozen(model.network, units, model.quantisation, teacher))
    devices = mesh.size * hosts.count()
    parts = math.ceil(batch_size / choices.microbatch_images / devices)
    width = math.ceil(batch_size / parts / devices) * devices
    places = np.arange(parts * width).reshape(parts, width)[:, hosts.share(width)]

    def example(number: int) -> tuple[np.ndarray, int]:
        index = shuffled(len(images), loop.seed, number)
        rng = np.random.default_rng([loop.seed, number, 1])
        pixels = random_crop(images.sources[index], objective.preprocessing, rng)
        return pixels, images.labels[index]

    def batch(step: int) -> tuple[Batch, np.ndarray]:
        numbers = np.ravel(step * parts * width + places).tolist()
        made = prefetch(example, numbers, ahead=len(numbers), threads=choices.augmenting_threads)
        pixels, labels = zip(*made, strict=True)
        return np.reshape(pixels, places.shape + pixels[0].shape), np.reshape(labels, places.shape)

    task = Task(
        title=directory.path.name,
        params=zero_deltas(model.network, spared),
        loss=objective,
        batch=batch,
        validate=lambda _: {},
        merit=lambda _: None,
        frozen=frozen,
    )
    logs = int(np.clip((loop.steps or 0) // STEPS_PER_LOG, 1, loop.validations))
    fit(task, replace(loop, validations=logs), directory, mesh)
    network = jax.jit(with_deltas)(frozen, directory.best_params(task.params))
    return replace(model, network=jax.device_get(network))


def zero_deltas(network: ConvNet, spared: Container[str] = ()) -> Deltas:
    return {
        name: Delta(*(jnp.zeros(x.shape) for x in (weight, bias, bias)))
        for name, (weight, bias) in network.arrays.items()
        if name != STEM and name not in spared
    }


def preconditioners(model: Model, images: Images) -> dict[str, Preconditioner]:
    """For each convolution, from its weights and its inputs on `images`."""
    observed, arrays, units = observe(model, images), model.network.arrays, {}
    for node in model.network.graph.convolutions():
        squares, seen = np.square(arrays[node.name][0]), observed[node.source]
        mean = seen.mean.mean(0)
        variance = np.maximum(seen.square.mean(0) - mean**2, 0)
        units[node.name] = Preconditioner(
            np.sqrt(squares.mean((0, 1, 2))), np.sqrt(response(squares, variance)), mean
        )
    return units


def with_deltas(frozen: Frozen, deltas: Deltas) -> ConvNet:
    """The network that the trained parameters stand for."""
    arrays = frozen.network.arrays
    for name, delta in deltas.items():
        (weight, bias), unit = arrays[name], frozen.units[name]
        step = delta.weight * unit.weight_unit + delta.gain * weight
        shift = delta.bias * unit.bias_unit - response(step, unit.input_mean)
        arrays[name] = weight + step, bias + shift
    return ConvNet(frozen.network.graph, arrays)


def rounding_error(network: ConvNet, quantisation: Quantisation) -> Array:
    """The mean squared distance of a weight from its rounded value, in steps of its scale."""
    total = jnp.zeros(())
    for name, (weight, _) in network.arrays.items():
        params = quantisation.weights[name]
        rounded = jax.lax.stop_gradient(params.fake_quantise(weight))
        total += jnp.square((weight - rounded) / params.scale).sum()
    return total / network.parameters()


def group_lasso(network: ConvNet, units: dict[str, Preconditioner]) -> Array:
    """The mean norm of a filter, relative to where it started. Unneeded ones shrink."""
    norms = [
        jnp.sqrt(jnp.square(weight / (units[name].weight_unit + 1e-12)).mean((0, 1, 2)) + 1e-8)
        for name, (weight, _) in network.arrays.items()
        if name != HEAD
    ]
    return jnp.concatenate(norms).mean()


def _class_maps(network: ConvNet, quantisation: Quantisation | None, images: Maps) -> Maps:
    network, hook = fake_quantised(network.rewired(network.graph.unpooled()), quantisation)
    # The logits' range is too narrow for single positions.
    return network.maps(images, lambda name, x: x if name == HEAD else hook(name, x), jnp.bfloat16)
