"""The saliency of each channel and each block: how much removing it would change the answers."""

import functools
from collections.abc import Callable, Container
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
from skipnet.vision.model.channels import channel_groups
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import Node
from skipnet.vision.model.losses import TEMPERATURE, distillation_loss, fisher_noise
from skipnet.vision.model.network import ConvNet, Maps, apply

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

    def sparing(self, nodes: Container[str], factor: float) -> "Importance":
        """With the saliencies of these nodes' channels and blocks multiplied."""

        def weight(name: str) -> float:
            return factor if name in nodes else 1

        return Importance(
            {s: r._replace(saliencies=weight(s) * r.saliencies) for s, r in self.channels.items()},
            lambda dropped: {b: weight(b) * x for b, x in self.blocks(dropped).items()},
        )


def by_magnitude(network: ConvNet) -> Importance:
    """A channel's share of the squared weights that write its group."""
    groups = channel_groups(network)
    norms = {name: np.square(weight).sum((0, 1, 2)) for name, (weight, _) in network.arrays.items()}
    totals = {group: np.zeros(width) for group, width in groups.widths.items()}
    for name, norm in norms.items():
        for group, part in groups.slices(name):
            totals[group] += norm[part]
    channels = {
        group: Ranking(np.argsort(-total, kind="stable"), -np.sort(-total) / total.sum())
        for group, total in totals.items()
        if group in groups.units
    }
    # A block's own groups are worth 1 each, beside its share of the stream that it writes to.
    blocks = {
        last: float(1 + norms[last].sum() / totals[groups.parts[last][0]].sum())
        for last in network.graph.droppable_blocks()
    }
    return Importance(channels, lambda dropped: {b: blocks[b] for b in blocks if b not in dropped})


def by_fisher(model: Model, images: Images, seed: int) -> Importance:
    """A second-order estimate of the change in the model's own answers, which needs no labels.

    A channel that others can predict costs only what they cannot: a pivoted Cholesky factor of
    the channels' correlations, weighted by their Fisher information, gives order and saliency.
    """
    run = partial(_statistics, model.card.preprocessing, jax.device_put(model.network))
    totals, _ = summed(run, model, images, seed, "ranking channels")
    channels = {group: _ranking(x, len(images)) for group, x in totals.items()}
    return Importance(channels, _measured_blocks(model, images.sample(BLOCK_IMAGES, seed)))


def summed[T](
    run: Callable[[Batch, PRNGKeyArray], T], model: Model, images: Images, seed: int, title: str
) -> tuple[T, int]:
    """The sum over batches of what `run` gives, and the number of batches."""
    total, count = None, 0
    for pixels in progress_bar(model.padded_batches(images), desc=title):
        found = run(pixels, jax.random.fold_in(jax.random.key(seed), count))
        total, count = _add(total, found) if count else found, count + 1
    return jax.device_get(total), count


def _measured_blocks(model: Model, images: Images) -> Callable[[tuple[str, ...]], dict[str, float]]:
    """Blocks stand in for each other, so every drop changes the others' saliencies."""
    blocks, pixels = model.network.graph.droppable_blocks(), list(model.padded_batches(images))
    run = partial(_logits_with, model.card.preprocessing, jax.device_put(model.network))

    @functools.cache
    def logits(dropped: tuple[str, ...]) -> np.ndarray:
        gates = {nodes[-1].branch: float(block not in dropped) for block, nodes in blocks.items()}
        return np.concatenate([run(gates, batch) for batch in pixels])

    @functools.cache
    def loss(*dropped: str) -> float:
        return float(distillation_loss(logits(()), logits(dropped)))

    return lambda gone: {b: max(0, loss(*gone, b) - loss(*gone)) for b in blocks if b not in gone}


@partial(jax.jit, static_argnums=0)
def _logits_with(
    preprocessing: Preprocessing, network: ConvNet, gates: dict[str, float], pixels: Batch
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
    preprocessing: Preprocessing, network: ConvNet, pixels: Batch, key: PRNGKeyArray
) -> dict[str, _Statistics]:
    graph, arrays = network.graph.unpooled(), network.arrays
    groups, wanted = channel_groups(network), ROWS_PER_IMAGE * len(pixels)

    def gated(gates: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        rows: dict[str, Array] = {}

        def step(node: Node, x: Maps, other: Maps | None) -> Maps:
            if node.dense:
                # A removed channel leaves its mean behind, in the next layer's bias.
                varying = jax.lax.stop_gradient(x - x.mean((0, 1, 2)))
                x += jnp.concatenate([gates[g] for g in groups.parts[node.source]], -1) * varying
                flat = varying.reshape(-1, x.shape[-1])
                sample = flat[:: max(1, len(flat) // wanted)]
                rows.update({group: sample[:, part] for group, part in groups.slices(node.source)})
            return apply(node, arrays.get(node.name), x, other, dtype=jnp.bfloat16)

        return graph.walk(preprocessing.standardised(pixels), step).mean((1, 2)), rows

    closed = {group: jnp.zeros((len(pixels), 1, 1, n)) for group, n in groups.widths.items()}
    logits, pull_back, rows = jax.vjp(gated, closed, has_aux=True)
    (gradients,) = pull_back(fisher_noise(key, logits / TEMPERATURE))
    return {
        group: _Statistics(jnp.square(gradients[group]).sum((0, 1, 2)), rows[group].T @ rows[group])
        for group in groups.units
    }


def _ranking(statistics: _Statistics, images: int) -> Ranking:
    """In the units of `distillation_loss`."""
    covariance = np.asarray(statistics.covariance, np.float64)
    weights = np.sqrt(statistics.fisher / (covariance.diagonal() + 1e-12))
    factor, pivots, rank, _ = dpstrf(covariance * np.outer(weights, weights), lower=True)
    saliencies = np.square(np.tril(factor)).sum(0) * (np.arange(len(factor)) < rank)
    return Ranking(pivots - 1, COMPOUNDING * saliencies / (2 * images))
