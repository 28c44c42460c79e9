"""What it would harm to remove each channel and each block."""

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
from skipnet.vision.model.distances import TEMPERATURE, divergence
from skipnet.vision.model.graph import (
    HEAD,
    IMAGE,
    Node,
    convolutions,
    droppable_blocks,
    spaces,
    unpooled,
    walk,
)
from skipnet.vision.model.resnet import Maps, ResNet, apply

COMPOUNDING = 2
"""Channels removed together do about this much more harm than the sum of their estimates."""
BLOCK_IMAGES = 32
CORRELATED_ROWS = 1024
"""Positions of each batch from which the channels' correlations are taken."""


class Ranking(NamedTuple):
    """Channels from the most important on, and the harm of losing each as the last one left."""

    order: Int[np.ndarray, " channels"]
    harms: Float[np.ndarray, " channels"]


class Importance(NamedTuple):
    channels: dict[str, Ranking]
    """For each space of coupled channels."""
    blocks: Callable[[tuple[str, ...]], dict[str, float]]
    """The further harm of dropping each block, once the given ones are gone."""

    def sparing(self, stage: str, factor: float) -> "Importance":
        """With the harms of one stage's channels and blocks multiplied."""

        def weight(name: str) -> float:
            return factor if name.startswith(stage) else 1

        return Importance(
            {s: r._replace(harms=weight(s) * r.harms) for s, r in self.channels.items()},
            lambda dropped: {b: weight(b) * harm for b, harm in self.blocks(dropped).items()},
        )


def by_magnitude(network: ResNet) -> Importance:
    """A channel's share of the squared weights that write its space."""
    space_of, arrays = spaces(network.graph), network.arrays
    norms = {name: np.square(weight).sum((0, 1, 2)) for name, (weight, _) in arrays.items()}
    totals: dict[str, np.ndarray] = {}
    for name in arrays.keys() - {HEAD}:
        totals[space_of[name]] = totals.get(space_of[name], 0) + norms[name]
    channels = {
        space: Ranking(np.argsort(-total, kind="stable"), -np.sort(-total) / total.sum())
        for space, total in totals.items()
    }
    # A block's own spaces are worth 1 each, beside its share of the stream that it writes to.
    blocks = {
        block: float(1 + norms[last.name].sum() / totals[space_of[last.name]].sum())
        for block, last in droppable_blocks(network.graph).items()
    }
    return Importance(channels, lambda dropped: {b: blocks[b] for b in blocks if b not in dropped})


def by_fisher(model: Model, images: Images, seed: int) -> Importance:
    """A second-order estimate of the change in the model's own answers, which needs no labels.

    A channel that others can predict costs only what they cannot: a pivoted Cholesky factor of
    the channels' correlations, weighted by their Fisher information, gives the order and the harms.
    """
    run = partial(_survey, model.card.preprocessing, jax.device_put(model.network))
    total = None
    for index, pixels in enumerate(
        progress_bar(model.whole_batches(images), desc="ranking channels")
    ):
        found = run(pixels, jax.random.fold_in(jax.random.key(seed), index))
        total = found if total is None else _add(total, found)
    channels = {
        space: _ranking(survey, len(images)) for space, survey in jax.device_get(total).items()
    }
    return Importance(channels, _measured_blocks(model, images.sample(BLOCK_IMAGES, seed)))


def _measured_blocks(model: Model, images: Images) -> Callable[[tuple[str, ...]], dict[str, float]]:
    """Blocks stand in for each other, so every drop changes the others' harms."""
    blocks, pixels = droppable_blocks(model.network.graph), list(model.whole_batches(images))
    run = partial(_logits_with, model.card.preprocessing, jax.device_put(model.network))

    @functools.cache
    def logits(dropped: tuple[str, ...]) -> np.ndarray:
        gates = {last.branch: float(block not in dropped) for block, last in blocks.items()}
        return np.concatenate([run(gates, batch) for batch in pixels])

    @functools.cache
    def harms(dropped: tuple[str, ...]) -> dict[str, float]:
        def distance(gone: tuple[str, ...]) -> float:
            return float(divergence(logits(()), logits(gone)))

        return {
            b: max(0, distance((*dropped, b)) - distance(dropped))
            for b in blocks
            if b not in dropped
        }

    return harms


@partial(jax.jit, static_argnums=0)
def _logits_with(
    preprocessing: Preprocessing, network: ResNet, gates: dict[str, float], pixels: Batch
) -> Array:
    def edit(name: str, maps: Maps) -> Maps:
        return maps * gates[name] if name in gates else maps

    return network.maps(preprocessing.standardised(pixels), edit, jnp.bfloat16).mean((1, 2))


class _Survey(NamedTuple):
    fisher: Float[Array, " channels"]
    covariance: Float[Array, "channels channels"]


_add = jax.jit(partial(jax.tree.map, jnp.add), donate_argnums=0)


@partial(jax.jit, static_argnums=0)
def _survey(
    preprocessing: Preprocessing, network: ResNet, pixels: Batch, key: PRNGKeyArray
) -> dict[str, _Survey]:
    graph, arrays = unpooled(network.graph), network.arrays
    space_of = spaces(graph)
    readers = [node for node in convolutions(graph) if node.source != IMAGE]

    def gated(gates: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        rows = {}

        def step(node: Node, x: Maps, residual: Maps | None) -> Maps:
            if node in readers:
                # A removed channel leaves its mean behind, in the next layer's bias.
                varying = jax.lax.stop_gradient(x - x.mean((0, 1, 2)))
                x += gates[space_of[node.source]] * varying
                flat = varying.reshape(-1, x.shape[-1])
                rows[space_of[node.source]] = flat[:: max(1, len(flat) // CORRELATED_ROWS)]
            return apply(node, arrays.get(node.name), x, residual, dtype=jnp.bfloat16)

        return walk(graph, preprocessing.standardised(pixels), step).mean((1, 2)), rows

    closed = {
        space_of[n.source]: jnp.zeros((len(pixels), 1, 1, arrays[n.name][0].shape[2]))
        for n in readers
    }
    logits, pull_back, rows = jax.vjp(gated, closed, has_aux=True)
    # Noise whose covariance is the softmax's Fisher matrix.
    chances = jax.nn.softmax(logits / TEMPERATURE)
    noise = jnp.sqrt(chances) * jax.random.rademacher(key, logits.shape)
    (slopes,) = pull_back(noise - chances * noise.sum(-1, keepdims=True))
    return {
        space: _Survey(jnp.square(slope).sum((0, 1, 2)), rows[space].T @ rows[space])
        for space, slope in slopes.items()
    }


def _ranking(survey: _Survey, images: int) -> Ranking:
    """In the units of `divergence`."""
    covariance = np.asarray(survey.covariance, np.float64)
    weights = np.sqrt(survey.fisher / (covariance.diagonal() + 1e-12))
    factor, pivots, rank, _ = dpstrf(covariance * np.outer(weights, weights), lower=True)
    harms = np.square(np.tril(factor)).sum(0) * (np.arange(len(factor)) < rank)
    return Ranking(pivots - 1, COMPOUNDING * harms / (2 * images))
