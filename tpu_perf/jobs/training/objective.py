"""The loss that training minimises."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from runkit import backend
from runkit.training.step import Loss
from tpu_perf.jobs.training.batches import Example
from tpu_perf.model.network import Network
from tpu_perf.ranking.losses import graph_loss
from tpu_perf.settings import LossName

SHARPNESS_RATE = 10
"""Adam moves each weight about equally fast, and the log sharpness has much further to go."""


def batch_loss(network: Network, name: LossName) -> Loss:
    """The mean over a batch's graphs of the named loss, as a function of weights and batch."""

    def example_loss(params: Any, example: Example) -> Float[Array, ""]:
        scores = network.scores(params["network"], example.block)[example.order]
        sharpness = jnp.exp(SHARPNESS_RATE * params["sharpness"])
        return graph_loss(name, scores, example.labels, sharpness)

    def loss(params: Any, batch: Example) -> Float[Array, ""]:
        each = partial(example_loss, params)
        if network.kind == "tile" or backend.current().graphs_at_once:
            return jax.vmap(each)(batch).mean()
        return jax.lax.map(each, batch).mean()

    return loss
