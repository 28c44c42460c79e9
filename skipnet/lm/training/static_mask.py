"""The loss of a model with no controllers, in which a skipped layer is never computed."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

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
    distillation: float = 0,
    rematerialise: bool = False,
) -> Float[Array, ""]:
    """(1 - w) * cross-entropy + w * KL(teacher, student), where w is `distillation`.

    The student is the `running` layers of `model`, holding `tuned`. The teacher is `model` as it
    is, so the two share their frozen weights.
    """
    predicted = log_probabilities(tuned, model, batch, running, rematerialise)
    losses = batch.cross_entropy(predicted)
    if distillation:
        taught = log_probabilities({}, model, batch, tuple(range(model.depth)))
        losses += distillation * (divergence(taught, predicted) - losses)
    return batch.mean(losses)


def log_probabilities(
    tuned: Tuned,
    model: Tunable,
    batch: Packed,
    running: tuple[int, ...],
    rematerialise: bool = False,
) -> Float[Array, "rows answers vocabulary"]:
    rows, embeddings, kept = batch.rows, model.embeddings, np.array(running)
    placement = Placement.at(embeddings.architecture, rows.positions, rows.segments)

    def through(x: States, inputs: tuple[Array, Tuned]) -> tuple[States, None]:
        index, own = inputs
        # Choosing the layers before the scan would copy every frozen weight.
        layer = holding(jax.tree.map(lambda stack: stack[index], model.layers), own)
        return layer.block(x, placement)[0], None

    body = jax.checkpoint(through) if rematerialise else through
    inputs = jnp.array(kept), {name: stack[kept] for name, stack in tuned.items()}
    states, _ = jax.lax.scan(body, embeddings.embed(rows.tokens, rows.positions), inputs)
    return model.predictions(states, batch)
