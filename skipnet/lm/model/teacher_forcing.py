"""The teacher-forced pass: what cached decoding computes, for whole sequences at once."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from skipnet.lm.model.decoder import Decoder, Layer, zero_keys_values
from skipnet.transformer.layers.attention import SHARED, KeysValues, Placement
from skipnet.transformer.layers.block import States
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.policies import RUN


class Rows(NamedTuple):
    """Each row holds a shared prefix, which runs every layer, and examples that follow it."""

    tokens: Int[Array, "rows tokens"]
    positions: Int[Array, "rows tokens"]
    segments: Int[Array, "rows tokens"]
    deciders: Int[Array, "rows tokens"]
    """Whose decisions a token follows: the prompt's last token's, or a generated token's own."""


class Exploration(NamedTuple):
    """How training departs from the controllers' own probabilities. By default it does not."""

    sharpness: ArrayLike = 1.0
    """Multiplies the logits."""
    similar: tuple[ArrayLike, ArrayLike, ArrayLike] | None = None
    """(cosine, run, boost): after `run` layers that each kept the state within `cosine`, the
    probability of skipping rises by `boost`."""
    pathwise: ArrayLike | None = None
    """The weight of a gradient that flows from the states into the decisions."""


class Trace(NamedTuple):
    states: States
    skipped: Bool[Array, "layers rows tokens"]
    probabilities: Float[Array, "layers rows tokens"]
    """From which each token's decision was drawn; 0 where the layer had to run."""
    inputs: Float[Array, "layers rows tokens width"]


def stacked[T](layers: Sequence[T]) -> T:
    """One layer whose arrays have a leading axis of layers."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)


def teacher_forced_pass(
    embeddings: EmbeddingsAndHead,
    layers: Layer,
    rows: Rows,
    thresholds: Float[Array, "layers rows tokens"],
    exploration: Exploration = Exploration(),
    rematerialise: bool = False,
) -> Trace:
    """`layers` is `stacked`. Every block runs, and a skipping token drops its result."""
    placement = Placement.at(embeddings.architecture, rows.positions, rows.segments)

    def followed(decisions: Array) -> Array:
        return jnp.take_along_axis(decisions, rows.deciders, axis=1)

    def through(carry: tuple, inputs: tuple[Layer, Array]) -> tuple:
        (x, below, similar_run), (layer, threshold) = carry, inputs
        logit = layer.skip_logit(jax.lax.stop_gradient(x)) * exploration.sharpness
        probability = jax.nn.sigmoid(logit)
        if exploration.similar is not None:
            _, run, boost = exploration.similar
            probability = jnp.minimum(probability + boost * (similar_run >= run), 1)
        free = (rows.segments != SHARED) & (followed(threshold + 0 * logit) < RUN)
        skipped = followed(probability > threshold) & free
        probability = followed(probability) * free

        amount = skipped.astype(x.dtype)
        if exploration.pathwise is not None:
            # In expectation this averages the loss's slopes at skipping and at running, which
            # is the true difference between the two if the loss is quadratic between them.
            other = jax.lax.stop_gradient(jnp.abs(amount - probability))
            slope = exploration.pathwise * other / 2 * followed(logit)
            amount += slope - jax.lax.stop_gradient(slope)
        y, own = layer.block(x, placement, stand_in=(amount, below))
        y = layer.adapted(x, amount[..., None] * x + (1 - amount[..., None]) * y)
        if exploration.similar is not None:
            similar_run = jnp.where(_cosine(x, y) > exploration.similar[0], similar_run + 1, 0)
        return (y, own, similar_run), (skipped, probability, x)

    x, shape = embeddings.embed(rows.tokens, rows.positions), rows.tokens.shape
    start = x, zero_keys_values(embeddings.architecture, *shape), jnp.zeros(shape, int)
    body = jax.checkpoint(through) if rematerialise else through
    (states, _, _), decisions = jax.lax.scan(body, start, (layers, thresholds))
    return Trace(states, *decisions)


def decoded_states(
    decoder: Decoder,
    tokens: Int[np.ndarray, "rows tokens"],
    thresholds: Float[np.ndarray, "tokens layers"],
) -> States:
    """The pass in which every token decides for itself, as a generated one does.

    It goes a layer at a time, since `stacked` would hold a second copy of the weights.
    """
    x, own, placement = _embed(decoder.embeddings, tokens)
    for layer, of_layer in zip(decoder.layers, thresholds.T, strict=True):
        x, own = _apply_layer(layer, x, own, placement, of_layer)
    return x


@jax.jit
def _embed(embeddings: EmbeddingsAndHead, tokens: Array) -> tuple[States, KeysValues, Placement]:
    positions = jnp.arange(tokens.shape[1])[None]
    below = zero_keys_values(embeddings.architecture, *tokens.shape)
    return (
        embeddings.embed(tokens, positions),
        below,
        Placement.at(embeddings.architecture, positions),
    )


@jax.jit
def _apply_layer(
    layer: Layer, x: States, below: KeysValues, placement: Placement, thresholds: Array
) -> tuple[States, KeysValues]:
    return layer(x, below, placement, layer.skips(x, thresholds))


def _cosine(a: States, b: States) -> Float[Array, "rows tokens"]:
    return (a * b).sum(-1) * jax.lax.rsqrt((a * a).sum(-1) * (b * b).sum(-1))
