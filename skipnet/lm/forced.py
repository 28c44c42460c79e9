"""The teacher-forced pass: what cached decoding computes, for whole sequences at once."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from skipnet.lm.decoder import Layer, nothing_below
from skipnet.transformer.attention import SHARED, KeysValues, Placement
from skipnet.transformer.block import States
from skipnet.transformer.ends import Ends


class Rows(NamedTuple):
    """Each row holds a shared prefix, which runs every layer, and examples that follow it."""

    tokens: Int[Array, "rows tokens"]
    positions: Int[Array, "rows tokens"]
    segments: Int[Array, "rows tokens"]
    deciders: Int[Array, "rows tokens"]
    """Whose decisions a token follows: the prompt's last token's, or a generated token's own."""


class Trace(NamedTuple):
    states: States
    skipped: Bool[Array, "layers rows tokens"]
    skip_logits: Float[Array, "layers rows tokens"]


def stacked(layers: Sequence[Layer]) -> Layer:
    """One layer whose arrays have a leading axis of layers."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)


def forced_pass(
    ends: Ends,
    layers: Layer,
    rows: Rows,
    thresholds: Float[Array, "layers rows tokens"],
    rematerialise: bool = False,
) -> Trace:
    """`layers` is `stacked`. Every block runs, and a skipping token drops its result."""
    placement = Placement.at(ends.architecture, rows.positions, rows.segments)

    def through(carry: tuple[States, KeysValues], inputs: tuple[Layer, Array]) -> tuple:
        (x, below), (layer, threshold) = carry, inputs
        skipped = jnp.take_along_axis(layer.skips(x, threshold), rows.deciders, axis=1)
        skipped &= rows.segments != SHARED
        y, own = layer.block(x, placement, stand_in=(skipped, below))
        y = layer.adapted(x, jnp.where(skipped[..., None], x, y))
        return (y, own), (skipped, layer.skip_logit(x))

    start = (
        ends.embed(rows.tokens, rows.positions),
        nothing_below(ends.architecture, *rows.tokens.shape),
    )
    body = jax.checkpoint(through) if rematerialise else through
    (states, _), (skipped, logits) = jax.lax.scan(body, start, (layers, thresholds))
    return Trace(states, skipped, logits)
