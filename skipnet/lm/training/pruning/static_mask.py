"""A model with no controllers that has lost some layers: its predictions and its loss."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from skipnet.lm.decoding.calibration import divergence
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
    rematerialise: bool = False,
    teacher: Tunable | None = None,
    distillation: float = 0,
) -> Float[Array, ""]:
    """(1 - w) * cross-entropy + w * KL(teacher, student), where w is `distillation`.

    The student is the `running` layers of `model`, holding `tuned`.
    """
    predicted = _predict_tuned(tuned, model, batch, running, rematerialise)
    losses = batch.cross_entropy(predicted)
    if teacher:
        taught = predict_without(teacher, batch, mask_of((), teacher))
        losses += distillation * (divergence(taught, predicted) - losses)
    return batch.mean(losses)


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
        return model.layer(running[place]).block(x, placement)[0]

    x = embeddings.embed(rows.tokens, rows.positions)
    return model.predictions(jax.lax.fori_loop(0, (~removed).sum(), through, x), batch)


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
        # Choosing all the layers before the loop would hold a copy of their weights.
        return holding(model.layer(index), own).block(x, placement)[0], None

    body = jax.checkpoint(through) if rematerialise else through
    inputs = jnp.array(kept), {name: stack[kept] for name, stack in tuned.items()}
    states, _ = jax.lax.scan(body, embeddings.embed(rows.tokens, rows.positions), inputs)
    return model.predictions(states, batch)
