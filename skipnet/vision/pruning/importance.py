"""The saliency of each channel and each block: how much removing it would change the answers."""

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.linalg.lapack import dpstrf

from runkit.cli.console import progress_bar
from skipnet.vision.card import Preprocessing
from skipnet.vision.data.images import Batch, Images
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import HEAD, IMAGE, Node
from skipnet.vision.model.losses import TEMPERATURE, distillation_loss
from skipnet.vision.model.resnet import Maps, ResNet, apply

COMPOUNDING = 2
"""Channels removed together do about this much more harm than the sum of their estimates."""
BLOCK_IMAGES = 32
ROWS_PER_IMAGE = 128
"""Positions from which the channels' correlations are taken."""


class Ranking(NamedTuple):
    """Channels from the most important on, and the saliency of each as the last one left."""

    order: Int[np.ndarray, " channels"]
    saliencies: Float[np.ndarray, " channels"]


class Importance(NamedTuple):
    channels: dict[str, Ranking]
    """For each group of coupled channels."""
    blocks: Callable[[tuple[str, ...]], dict[str, float]]
    """The saliency of dropping each block, once the given ones are gone."""

    def sparing(self, stage: str, factor: float) -> "Importance":
        """With the saliencies of one stage's channels and blocks multiplied."""

        def weight(name: str) -> float:
            return factor if name.startswith(stage) else 1

        return Importance(
            {s: r._replace(saliencies=weight(s) * r.saliencies) for s, r in self.channels.items()},
            lambda dropped: {b: weight(b) * x for b, x in self.blocks(dropped).items()},
        )


def by_magnitude(network: ResNet) -> Importance:
    """A channel's share of the squared weights that write its group."""
    group_of, arrays = network.graph.channel_groups(), network.arrays
    norms = {name: np.square(weight).sum((0, 1, 2)) for name, (weight, _) in arrays.items()}
    totals: dict[str, np.ndarray] = {}
    for name in arrays.keys() - {HEAD}:
        totals[group_of[name]] = totals.get(group_of[name], 0) + norms[name]
    channels = {
        group: Ranking(np.argsort(-total, kind="stable"), -np.sort(-total) / total.sum())
        for group, total in totals.items()
    }
    # A block's own groups are worth 1 each, beside its share of the stream that it writes to.
    blocks = {
        block: float(1 + norms[last.name].sum() / totals[group_of[last.name]].sum())
        for block, last in network.graph.droppable_blocks().items()
    }
    return Importance(channels, lambda dropped: {b: blocks[b] for b in blocks if b not in dropped})


def by_fisher(model: Model, images: Images, seed: int) -> Importance:
    """A second-order estimate of the change in the model's own answers, which needs no labels.

    A channel that others can predict costs only what they cannot: a pivoted Cholesky factor of
    the channels' correlations, weighted by their Fisher information, gives order and saliency.
    """
    run = partial(_statistics, model.card.preprocessing, jax.device_put(model.network))
    total, batches = None, progress_bar(model.padded_batches(images), desc="ranking channels")
    for index, pixels in enumerate(batches):
        found = run(pixels, jax.random.fold_in(jax.random.key(seed), index))
        total = found if total is None else _add(total, found)
    channels = {group: _ranking(x, len(images)) for group, x in jax.device_get(total).items()}
    return Importance(channels, _measured_blocks(model, images.sample(BLOCK_IMAGES, seed)))


def _measured_blocks(model: Model, images: Images) -> Callable[[tuple[str, ...]], dict[str, float]]:
    """Blocks stand in for each other, so every drop changes the others' saliencies."""
    blocks, pixels = model.network.graph.droppable_blocks(), list(model.padded_batches(images))
    run = partial(_logits_with, model.card.preprocessing, jax.device_put(model.network))

    @functools.cache
    def logits(dropped: tuple[str, ...]) -> np.ndarray:
        gates = {last.branch: float(block not in dropped) for block, last in blocks.items()}
        return np.concatenate([run(gates, batch) for batch in pixels])

    @functools.cache
    def loss(*dropped: str) -> float:
        return float(distillation_loss(logits(()), logits(dropped)))

    return lambda gone: {b: max(0, loss(*gone, b) - loss(*gone)) for b in blocks if b not in gone}


@partial(jax.jit, static_argnums=0)
def _logits_with(
    preprocessing: Preprocessing, network: ResNet, gates: dict[str, float], pixels: Batch
) -> Array:
    def hook(name: str, maps: Maps) -> Maps:
        return maps * gates[name] if name in gates else maps

    return network.maps(preprocessing.standardised(pixels), hook, jnp.bfloat16).mean((1, 2))


class _Statistics(NamedTuple):
    fisher: Float[Array, " channels"]
    covariance: Float[Array, "channels channels"]


_add = jax.jit(partial(jax.tree.map, jnp.add), donate_argnums=0)


@partial(jax.jit, static_argnums=0)
def _statistics(
    preprocessing: Preprocessing, network: ResNet, pixels: Batch, key: PRNGKeyArray
) -> dict[str, _Statistics]:
    graph, arrays = network.graph.unpooled(), network.arrays
    group_of, wanted = graph.channel_groups(), ROWS_PER_IMAGE * len(pixels)
    readers = [node for node in graph.convolutions() if node.source != IMAGE]

    def gated(gates: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        rows = {}

        def step(node: Node, x: Maps, residual: Maps | None) -> Maps:
            if node in readers:
                # A removed channel leaves its mean behind, in the next layer's bias.
                varying = jax.lax.stop_gradient(x - x.mean((0, 1, 2)))
                x += gates[group_of[node.source]] * varying
                flat = varying.reshape(-1, x.shape[-1])
                rows[group_of[node.source]] = flat[:: max(1, len(flat) // wanted)]
            return apply(node, arrays.get(node.name), x, residual, dtype=jnp.bfloat16)

        return graph.walk(preprocessing.standardised(pixels), step).mean((1, 2)), rows

    closed = {
        group_of[n.source]: jnp.zeros((len(pixels), 1, 1, arrays[n.name][0].shape[2]))
        for n in readers
    }
    logits, pull_back, rows = jax.vjp(gated, closed, has_aux=True)
    # Noise whose covariance is the softmax's Fisher matrix.
    probs = jax.nn.softmax(logits / TEMPERATURE)
    noise = jnp.sqrt(probs) * jax.random.rademacher(key, logits.shape)
    (gradients,) = pull_back(noise - probs * noise.sum(-1, keepdims=True))
    return {
        group: _Statistics(jnp.square(gradient).sum((0, 1, 2)), rows[group].T @ rows[group])
        for group, gradient in gradients.items()
    }


def _ranking(statistics: _Statistics, images: int) -> Ranking:
    """In the units of `distillation_loss`."""
    covariance = np.asarray(statistics.covariance, np.float64)
    weights = np.sqrt(statistics.fisher / (covariance.diagonal() + 1e-12))
    factor, pivots, rank, _ = dpstrf(covariance * np.outer(weights, weights), lower=True)
    saliencies = np.square(np.tril(factor)).sum(0) * (np.arange(len(factor)) < rank)
    return Ranking(pivots - 1, COMPOUNDING * saliencies / (2 * images))
