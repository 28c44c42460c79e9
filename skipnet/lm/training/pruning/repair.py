"""Makes up for removed layers in closed form, before any training.

Each remaining layer's last linear map is refitted by ridge regression, so that the states after it
are those that the whole model gives the next remaining layer. ReplaceMe (Shopkhoev et al. 2025)
fits one such map, to one run of removed layers.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from runkit.cli.console import progress_bar
from skipnet.lm.model.decoder import Layer
from skipnet.lm.model.teacher_forcing import Rows
from skipnet.lm.training.packing import PADDING, Packed
from skipnet.lm.training.tunable import Tunable
from skipnet.transformer.layers.attention import Placement, attend
from skipnet.transformer.layers.block import States
from skipnet.transformer.layers.linear import product
from skipnet.transformer.layers.lora import frozen_weight
from skipnet.transformer.tuning import Tuned

RIDGE = 0.03
"""Relative to each input channel's energy, plus the mean channel's."""

type Hidden = Float[Array, "rows tokens mlp_width"]


def repaired_weights(model: Tunable, running: Sequence[int], batches: Sequence[Packed]) -> Tuned:
    """New frozen weights, by their names in a checkpoint, for the model of the `running` layers.

    Each fit sees the states that the fits before it left, and so corrects their errors too.
    """
    if model.embeddings.architecture.wiring == "post_norm":
        return {}  # There a norm follows the map, so its effect is not linear.
    rows = [batch.rows for batch in batches]
    wanted = own = [_embedded(model, row) for row in rows]
    weights: Tuned = {}
    spans = list(itertools.pairwise([*running, model.depth]))
    for index, following in progress_bar(spans, desc="repairing"):
        layer, exact = model.layer(index), own is wanted
        own, hidden = _applied(layer, own, rows)
        wanted = own if exact else _applied(layer, wanted, rows)[0]
        for removed in range(index + 1, following):
            wanted = _applied(model.layer(removed), wanted, rows)[0]
        if own is not wanted:
            change = _fitted(hidden, own, wanted, rows)
            own = [_changed(x, h, change) for x, h in zip(own, hidden, strict=True)]
            weights[f"blocks.{index}.down"] = np.asarray(frozen_weight(layer.block.down) + change)
    return weights


def _applied(
    layer: Layer, states: Sequence[States], rows: Sequence[Rows]
) -> tuple[list[States], list[Hidden]]:
    outputs = [_apply(layer, x, row) for x, row in zip(states, rows, strict=True)]
    return [x for x, _ in outputs], [hidden for _, hidden in outputs]


def _fitted(*columns: Sequence) -> Float[Array, "width mlp_width"]:
    gram = moment = jnp.zeros(())
    for parts in zip(*columns, strict=True):
        gram, moment = _accumulated(gram, moment, *parts)
    return _solved(gram, moment)


@jax.jit
def _embedded(model: Tunable, rows: Rows) -> States:
    return model.embeddings.embed(rows.tokens, rows.positions)


@jax.jit
def _apply(layer: Layer, x: States, rows: Rows) -> tuple[States, Hidden]:
    block = layer.block
    placement = Placement.at(block.architecture, rows.positions, rows.segments)
    mixed, _ = attend(block.architecture, block.project(x), placement, None, dtype=block.qkv.dtype)
    attended, hidden = block.expand(x, mixed)
    return attended + block.down(hidden), hidden


@jax.jit
def _accumulated(
    gram: Array, moment: Array, hidden: Hidden, own: States, wanted: States, rows: Rows
) -> tuple[Array, Array]:
    # The next layer normalises each state, and the first token's is a hundred times the others'.
    weight = (rows.segments != PADDING) * jax.lax.rsqrt(jnp.square(wanted).sum(-1) + 1e-12)
    inputs, errors = (
        (x * weight[..., None]).reshape(-1, x.shape[-1]).T for x in (hidden, wanted - own)
    )
    return gram + product(inputs, inputs), moment + product(inputs, errors)


@jax.jit
def _solved(gram: Array, moment: Array) -> Array:
    energy = jnp.diag(gram)
    ridge = jnp.diag(RIDGE * (energy + energy.mean()) + 1e-12)
    return jax.scipy.linalg.solve(gram + ridge, moment, assume_a="pos").T


@jax.jit
def _changed(x: States, hidden: Hidden, change: Array) -> States:
    return x + product(hidden, change)
