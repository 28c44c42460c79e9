"""The group network: attention over the graph, pooled by group, corrects each option's prior."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tpu_perf.data import schema
from tpu_perf.model.context import ContextEncoder
from tpu_perf.model.grouped.encoder import GroupBlock, GroupedGraph
from tpu_perf.model.layers import Dense, Head, random_param, rms_norm, soft_exp
from tpu_perf.settings import ModelSettings

UNGATED_SCALE = 0.1


class GroupNetwork(nnx.Module):
    def __init__(self, like: GroupBlock, settings: ModelSettings, rng: np.random.Generator) -> None:
        width = settings.width
        self.context = ContextEncoder(like.graph.context, settings, rng)
        self.group = Dense(schema.PORTS * width, width, settings, rng)
        self.option = Dense(like.graph.features.shape[1], width, settings, rng)
        self.mix = Dense(width, width, settings, rng)
        # From zero, so that training starts at the prior.
        self.corrections = random_param(rng, (width, 2 * schema.PORTS + 1), 0)
        self.base = Head(width, rng)

    def __call__(self, block: GroupBlock) -> Float[Array, " configs"]:
        """The logarithm of each config's cost."""
        log_base, costs = self.costs(block.graph)
        is_group = block.graph.shares[:, None] > 0
        return log_base + jnp.log1p(jnp.sum(costs[block.options], axis=0, where=is_group))

    def costs(self, graph: GroupedGraph) -> tuple[Float[Array, ""], Float[Array, " options"]]:
        """The logarithm of the graph's base cost, and each option's cost as a share of it."""
        ops = self.context(graph.context)[graph.anchors].reshape(len(graph.anchors), -1)
        weighted = ops * graph.op_weights[:, None]
        groups = self.group(jraph.segment_sum(weighted, graph.group_of_op, len(graph.shares)))
        hidden = groups[graph.owners] + self.option(jnp.asarray(graph.features))
        hidden += self.mix(jax.nn.silu(hidden))
        corrections = jnp.matmul(
            jax.nn.silu(rms_norm(hidden)), self.corrections[...], precision="highest"
        )
        to_gates, to_magnitudes, ungated = jnp.split(corrections, [3, 6], axis=1)

        prior = graph.prior
        gates = jax.nn.sigmoid(4 * (prior.gates + to_gates) - 2)
        by_slot = prior.varies * gates * jnp.exp(prior.log_magnitudes) * soft_exp(to_magnitudes)
        # A gate that is shut passes no gradient, so this learns the costs that the prior denies.
        others = UNGATED_SCALE * jnp.sqrt(graph.shares)[graph.owners] * soft_exp(ungated[:, 0])
        whole = rms_norm((groups * graph.shares[:, None]).sum(axis=0, keepdims=True))
        return graph.log_seconds + self.base(whole)[0], by_slot.sum(axis=1) + others
