"""A vector for each node from its place in the program, whatever the config."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Int

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph
from tpu_perf.distinct import distinct
from tpu_perf.model.features import Features, join, node_features, stored_features
from tpu_perf.model.layers import Dense, MessagePassing, States, random_param, rms_norm
from tpu_perf.model.states import Neighbours, Round, refine
from tpu_perf.settings import ModelSettings

OPCODE_WIDTH = 32


class Context(NamedTuple):
    opcodes: Int[np.ndarray, " states"]
    features: Features
    rounds: tuple[Round, ...]


def number_context(
    graph: Graph, wanted: np.ndarray, settings: ModelSettings
) -> tuple[Context, Int[np.ndarray, " nodes"]]:
    """The work that gives vectors for the `wanted` nodes, and each such node's final state.

    Nodes too far away to matter are left out, and a model's repeated layers share their states.
    """
    neighbours = Neighbours.both_ways(len(graph.opcodes), graph.edges)
    needed = [np.unique(wanted)]
    for _ in range(settings.context_rounds):
        needed.append(neighbours.around(needed[-1]))

    nodes = needed.pop()
    ids, examples = distinct(
        join(stored_features(graph, nodes), graph.opcodes[nodes], neighbours.degrees[nodes])
    )
    states = np.zeros((len(graph.opcodes), 1), np.int32)
    states[nodes, 0] = ids
    rounds = []
    for receivers in reversed(needed):
        states[receivers], step = refine(states, neighbours, receivers)
        rounds.append(step)

    features = node_features(graph, nodes[examples], neighbours.degrees, settings.shape_features)
    opcodes = graph.opcodes[nodes[examples]].astype(np.int32)
    return Context(opcodes, features, tuple(rounds)), states[:, 0]


class ContextEncoder(nnx.Module):
    def __init__(self, like: Context, settings: ModelSettings, rng: np.random.Generator) -> None:
        # A small start: an opcode that training never meets then adds little noise.
        self.opcodes = random_param(rng, (len(schema.OPCODE_NAMES), OPCODE_WIDTH), 0.1)
        self.input = Dense(OPCODE_WIDTH + like.features.shape[1], settings.width, settings, rng)
        self.rounds = nnx.List([MessagePassing(settings, rng) for _ in like.rounds])

    def __call__(self, context: Context) -> States:
        embedded = jnp.asarray(self.opcodes[...])[context.opcodes]
        states = self.input(jnp.concatenate([embedded, context.features], axis=1))
        for layer, graph in zip(self.rounds, context.rounds, strict=True):
            states = layer(states, graph)
        return rms_norm(states)
