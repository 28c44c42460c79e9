"""The loss that training minimises."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from runkit.step import Loss
from tpu_perf.jobs.batches import Example
from tpu_perf.model.network import Network
from tpu_perf.ranking.losses import graph_loss
from tpu_perf.settings import LossName

SHARPNESS_RATE = 10
"""Adam moves each weight about equally fast, and the log sharpness has much further to go."""


def batch_loss(network: Network, name: LossName) -> Loss:
    def example_loss(params: Any, example: Example) -> Float[Array, ""]:
        scores = network.scores(params["network"], example.block)[example.order]
        sharpness = jnp.exp(SHARPNESS_RATE * params["sharpness"])
        return graph_loss(name, scores, example.labels, sharpness)

    def loss(params: Any, batch: Example) -> Float[Array, ""]:
        each = partial(example_loss, params)
        # Layout graphs are large enough to take one at a time, and XLA's batched scatter is slow.
        losses = jax.lax.map(each, batch) if network.kind == "layout" else jax.vmap(each)(batch)
        return losses.mean()

    return loss
