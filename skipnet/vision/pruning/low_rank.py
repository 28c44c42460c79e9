"""Splits a convolution into a narrower one and a pointwise one that widens its outputs again.

The narrow one keeps the directions of the outputs that matter most: those that vary much, and
that the model's answers depend on. Unlike a pruned channel, a direction can mix every filter.
"""

from collections.abc import Container, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
import scipy.linalg
from jaxtyping import Array, Float, PRNGKeyArray

from skipnet.vision.card import Preprocessing
from skipnet.vision.data.images import Batch, Images
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import BASIS, HEAD, STEM, Node
from skipnet.vision.model.losses import TEMPERATURE, fisher_noise
from skipnet.vision.model.network import ConvNet, Maps, apply, finish
from skipnet.vision.pruning.importance import ROWS_PER_IMAGE, summed
from skipnet.vision.pruning.planning import WIDTH_STEP
from skipnet.vision.settings import Budget

MOST_OUTPUTS = 2048
SPARED_SALIENCY = 3
DAMPING, FLOOR = 0.3, 1e-3
"""Added to the Fisher matrix's diagonal, since a few images miss some directions."""


class Moments(NamedTuple):
    """Of a convolution's outputs, before anything is added to them."""

    mean: Float[np.ndarray, " outputs"]
    square: Float[np.ndarray, "outputs outputs"]
    fisher: Float[np.ndarray, "outputs outputs"]


class Directions(NamedTuple):
    """The most salient first. `(y - mean) @ narrowing @ widening + mean` is y."""

    saliencies: Float[np.ndarray, " directions"]
    narrowing: Float[np.ndarray, "outputs directions"]
    widening: Float[np.ndarray, "directions outputs"]
    mean: Float[np.ndarray, " outputs"]

    @classmethod
    def of(cls, moments: Moments) -> "Directions":
        """Principal components, with errors weighted by the Fisher matrix."""
        mean, square, fisher = (np.asarray(x, np.float64) for x in moments)
        damping = DAMPING * fisher.diagonal() + FLOOR * fisher.diagonal().mean() + 1e-30
        root = np.linalg.cholesky(fisher + np.diag(damping))
        values, vectors = np.linalg.eigh(root.T @ (square - np.outer(mean, mean)) @ root)
        vectors = vectors[:, ::-1]
        widening = scipy.linalg.solve_triangular(root.T, vectors).T
        return cls(values[::-1].clip(0), root @ vectors, widening, mean)


def factorised(
    model: Model, images: Images, budget: Budget, limit: float, spared: Container[str], seed: int
) -> ConvNet:
    """With the ranks that lose least and cost at most `limit`, or as little as ranks can."""
    run = partial(_moments, model.card.preprocessing, jax.device_put(model.network))
    totals, batches = summed(run, model, images, seed, "finding low ranks")
    directions = {n: Directions.of(Moments(*(x / batches for x in m))) for n, m in totals.items()}
    saliencies = {
        name: own.saliencies * (SPARED_SALIENCY if name in spared else 1)
        for name, own in directions.items()
    }
    return split(model.network, directions, choose_ranks(model, saliencies, budget, limit))


def choose_ranks(
    model: Model, saliencies: Mapping[str, np.ndarray], budget: Budget, limit: float
) -> dict[str, int]:
    """Takes the least salient step for its saving. A split saves only below some rank, so a step
    may go to any lower one."""
    arrays, macs = model.network.arrays, model.layer_macs
    ranks: dict[str, int] = {}

    def cost(name: str, rank: int | None) -> int:
        weight, outputs = arrays[name][0], len(arrays[name][1])
        weights = rank * (weight.size // outputs + outputs) if rank else weight.size
        return weights * macs[name] // weight.size if budget == "macs" else weights + (rank or 0)

    def steps() -> Iterator[tuple[float, int, str, int]]:
        for name, own in saliencies.items():
            now = ranks.get(name)
            for rank in range(WIDTH_STEP, now or len(own), WIDTH_STEP):
                if (saving := cost(name, now) - cost(name, rank)) > 0:
                    yield own[rank:now].sum() / min(saving, excess), saving, name, rank

    excess = model.cost(budget) - limit
    while excess > 0 and (best := min(steps(), default=None)):
        _, saving, name, rank = best
        ranks[name], excess = rank, excess - saving
    return ranks


def split(network: ConvNet, directions: Mapping[str, Directions], ranks: Mapping) -> ConvNet:
    """With each convolution in `ranks` as two."""
    arrays, nodes = network.arrays, []
    for node in network.graph:
        if (rank := ranks.get(name := node.name)) is None:
            nodes.append(node)
            continue
        (weight, bias), (_, narrowing, widening, mean) = arrays[name], directions[name]
        # A rotation evens out the channels' sizes, so that one quantiser's scale suits them all.
        narrowing = scipy.fft.dct(narrowing[:, :rank], axis=1, norm="ortho")
        widening = scipy.fft.dct(widening[:rank], axis=0, norm="ortho")
        unit = np.abs(widening).max()
        narrow = np.asarray(weight) @ narrowing * unit, (bias - mean) @ narrowing * unit
        for key, pair in ((name + BASIS, narrow), (name, (widening[None, None] / unit, mean))):
            arrays[key] = np.float32(pair[0]), np.float32(pair[1])
        nodes.append(node._replace(name=name + BASIS, activation=None, other=None))
        nodes.append(Node(name, name + BASIS, activation=node.activation, other=node.other))
    return ConvNet(nodes, arrays)


def _splittable(network: ConvNet, size: int) -> list[str]:
    """A layer with one position for each image gives too few rows."""
    arrays, sides = network.arrays, network.graph.sides(size)
    return [
        node.name
        for node in network.graph
        if node.dense
        and node.name not in (STEM, HEAD)
        and BASIS not in node.name + node.source
        and sides[node.name] > 1
        and WIDTH_STEP < len(arrays[node.name][1]) <= MOST_OUTPUTS
    ]


@partial(jax.jit, static_argnums=0)
def _moments(
    preprocessing: Preprocessing, network: ConvNet, pixels: Batch, key: PRNGKeyArray
) -> dict[str, Moments]:
    arrays, names = network.arrays, _splittable(network, preprocessing.size)

    def nudged(nudges: dict[str, Array]) -> tuple[Array, dict[str, Maps]]:
        outputs = {}

        def step(node: Node, x: Maps, other: Maps | None) -> Maps:
            if node.name not in names:
                return apply(node, arrays.get(node.name), x, other, dtype=jnp.bfloat16)
            linear = node._replace(activation=None, other=None)
            outputs[node.name] = apply(linear, arrays[node.name], x, None, dtype=jnp.bfloat16)
            return finish(node, outputs[node.name] + nudges.get(node.name, 0), other)

        return network.graph.walk(preprocessing.standardised(pixels), step).mean((1, 2)), outputs

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(nudged, {})[1])
    logits, pull_back, outputs = jax.vjp(nudged, zeros, has_aux=True)
    (gradients,) = pull_back(fisher_noise(key, logits / TEMPERATURE))

    def moments(maps: Maps, gradient: Maps) -> Moments:
        positions = maps.shape[1] * maps.shape[2]
        # An odd stride does not keep to the same columns of an even map.
        y, g = (
            x.reshape(-1, x.shape[-1])[:: positions // ROWS_PER_IMAGE | 1] for x in (maps, gradient)
        )
        square, fisher = (jnp.matmul(x.T, x, precision="highest") / len(x) for x in (y, g))
        return Moments(y.mean(0), square, positions * fisher)  # type: ignore[arg-type]

    return {name: moments(outputs[name], gradients[name]) for name in names}
