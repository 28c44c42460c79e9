"""The per-node network, and the blocks of numbered configs that it scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from tpu_perf.data.graph import Graph
from tpu_perf.model.context import Context, ContextEncoder
from tpu_perf.model.layers import Dense, Head, MessagePassing, rms_norm, soft_exp
from tpu_perf.model.per_node.cost_graph import CostGraph, FirstStates
from tpu_perf.model.states import Round, refine
from tpu_perf.settings import ModelSettings

MAX_CONFIGS = 1024
MAX_CELLS = 1 << 23
"""Bounds a block's nodes x configs, and with it the host's memory."""
MAX_STATES = 1 << 16
"""Bounds a round's states, and with them the device's memory."""


class NodeBlock(NamedTuple):
    context: Context
    first: FirstStates
    rounds: tuple[Round, ...]
    states: Int[np.ndarray, "nodes configs"]
    """The last state of each node under each config."""
    is_node: Float[np.ndarray, " nodes"]


class NodeEncoder:
    """Turns a graph's configs into blocks. What does not depend on the configs is done once."""

    def __init__(self, graph: Graph, settings: ModelSettings) -> None:
        self.cost_graph = CostGraph(graph, settings)
        self._hops = settings.hops
        self._nodes = len(self.cost_graph.neighbours.degrees)

    def block(self, configs: np.ndarray, length: int | None = None) -> tuple[NodeBlock, int]:
        """A block of `length` columns, and how many leading `configs` fitted into it."""
        affordable = min(MAX_CONFIGS, 1 << max(1, (MAX_CELLS // self._nodes).bit_length() - 1))
        length = length or affordable
        count = min(len(configs), length, affordable)
        while True:
            states, rounds = self.cost_graph.first_states(configs[:count]), []
            for _ in range(self._hops):
                states, step = refine(states, self.cost_graph.neighbours)
                rounds.append(step)
            if count <= 2 or all(
                len(step.own) <= max(MAX_STATES, 4 * self._nodes) for step in rounds
            ):
                break
            count //= 2
        block = NodeBlock(
            self.cost_graph.context,
            self.cost_graph.states,
            tuple(rounds),
            np.pad(states, ((0, 0), (0, length - count)), mode="edge"),
            np.ones(self._nodes, np.float32),
        )
        return block, count


class NodeNetwork(nnx.Module):
    def __init__(self, like: NodeBlock, settings: ModelSettings, rng: np.random.Generator) -> None:
        width = settings.width
        inputs = like.first.features.shape[1] + like.first.anchors.shape[1] * width
        self.readout = settings.readout
        self.context = ContextEncoder(like.context, settings, rng)
        self.input = Dense(inputs, 2 * width, settings, rng)
        self.mix = Dense(2 * width, width, settings, rng)
        self.rounds = nnx.List([MessagePassing(settings, rng) for _ in like.rounds])
        self.head = Head(width, rng)

    def __call__(self, block: NodeBlock) -> Float[Array, " configs"]:
        """The logarithm of each config's cost."""
        is_node, (states, seconds) = block.is_node[:, None], self._last_states(block)
        if self.readout == "sum":
            costs = seconds * soft_exp(self.head(states), 2)
            return jnp.log((costs[block.states] * is_node).sum(axis=0))
        configs = jnp.arange(block.states.shape[1])
        counts = jnp.zeros((len(states), len(configs))).at[block.states, configs].add(is_node)
        pooled = jnp.matmul(counts.T, rms_norm(states), precision="highest") / is_node.sum()
        return self.head(pooled)

    def _last_states(self, block: NodeBlock) -> tuple[Array, Array]:
        first = block.first
        anchors = self.context(block.context)[first.anchors].reshape(len(first.anchors), -1)
        states = self.mix(jax.nn.silu(self.input(jnp.concatenate([anchors, first.features], 1))))
        seconds = jnp.asarray(first.seconds)
        for layer, graph in zip(self.rounds, block.rounds, strict=True):
            states, seconds = layer(states, graph), seconds[graph.own]
        return states, seconds
