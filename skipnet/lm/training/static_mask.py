"""A model with no controllers that has lost some layers: which to remove, and its loss."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from skipnet.lm.decoding.calibration import divergence, least_useful_layers
from skipnet.lm.model.decoder import Layer
from skipnet.lm.training.packing import Packed
from skipnet.lm.training.tunable import Tunable
from skipnet.transformer.layers.attention import Placement
from skipnet.transformer.layers.block import States
from skipnet.transformer.tuning import Tuned, holding


def static_mask_loss(
    tuned: Tuned,
    model: Tunable,
    batch: Packed,
    running: tuple[int, ...],
    distillation: float = 0,
    rematerialise: bool = False,
) -> Float[Array, ""]:
    """(1 - w) * cross-entropy + w * KL(teacher, student), where w is `distillation`.

    The student is the `running` layers of `model`, holding `tuned`. The teacher is `model` as it
    is, so the two share their frozen weights.
    """
    predicted = _predict_tuned(tuned, model, batch, running, rematerialise)
    losses = batch.cross_entropy(predicted)
    if distillation:
        taught = predict_without(model, batch, mask_of((), model))
        losses += distillation * (divergence(taught, predicted) - losses)
    return batch.mean(losses)


def least_useful(model: Tunable, rows: list[Packed], count: int, classifying: bool) -> list[int]:
    """The `count` layers without which the answers in `rows` change least, least useful first."""
    if classifying:
        # Losing the top layers upsets a classifier most at first, yet it heals no worse.
        return list(range(model.depth - 2, 0, -1))[:count]
    whole = [predict_without(model, row, mask_of((), model)) for row in rows]

    def harm(dropped: list[int]) -> float:
        mask = mask_of(dropped, model)
        gaps = (
            row.mean(divergence(own, predict_without(model, row, mask)))
            for row, own in zip(rows, whole, strict=True)
        )
        return float(sum(gaps))

    return least_useful_layers(harm, model.depth, count)


def mask_of(layers: Sequence[int], model: Tunable) -> Bool[np.ndarray, " layers"]:
    return np.isin(np.arange(model.depth), layers)


@jax.jit
def predict_without(
    model: Tunable, batch: Packed, removed: Bool[Array, " layers"]
) -> Float[Array, "rows answers vocabulary"]:
    """Log-probabilities. The mask is an argument, so one program serves them all."""
    rows, embeddings = batch.rows, model.embeddings
    placement = Placement.at(embeddings.architecture, rows.positions, rows.segments)
    running = jnp.argsort(removed, stable=True)

    def through(place: Array, x: States) -> States:
        return _layer(model, running[place]).block(x, placement)[0]

    x = embeddings.embed(rows.tokens, rows.positions)
    return model.predictions(jax.lax.fori_loop(0, (~removed).sum(), through, x), batch)


def _layer(model: Tunable, index: Array) -> Layer:
    """Choosing all the layers before a loop would hold a copy of their weights."""
    return jax.tree.map(lambda stack: stack[index], model.layers)


def _predict_tuned(
    tuned: Tuned,
    model: Tunable,
    batch: Packed,
    running: tuple[int, ...],
    rematerialise: bool,
) -> Float[Array, "rows answers vocabulary"]:
    rows, embeddings, kept = batch.rows, model.embeddings, np.array(running)
    placement = Placement.at(embeddings.architecture, rows.positions, rows.segments)

    def through(x: States, inputs: tuple[Array, Tuned]) -> tuple[States, None]:
        index, own = inputs
        return holding(_layer(model, index), own).block(x, placement)[0], None

    body = jax.checkpoint(through) if rematerialise else through
    inputs = jnp.array(kept), {name: stack[kept] for name, stack in tuned.items()}
    states, _ = jax.lax.scan(body, embeddings.embed(rows.tokens, rows.positions), inputs)
    return model.predictions(states, batch)
