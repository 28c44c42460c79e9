"""Runs a network over any number of configs, with few compiled programs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jaxtyping import Float

from tpu_perf.model import buckets
from tpu_perf.model.grouped.encoder import GroupEncoder
from tpu_perf.model.grouped.table import CostTable, Trust
from tpu_perf.model.network import Block, Encoder, Network
from tpu_perf.model.per_node.network import NodeEncoder
from tpu_perf.model.tile import TileEncoder

type Scores = Float[np.ndarray, " configs"]


class Scorer:
    """The group network runs once for a graph. The others run once for each block of configs."""

    def __init__(self, network: Network, block_shapes: Sequence[buckets.Sizes] = ()) -> None:
        self.network = network
        self._block_shapes = buckets.GrowingShapes(block_shapes)
        self._graph_shapes = buckets.GrowingShapes()
        self._scores = jax.jit(network.scores)
        self._costs = jax.jit(lambda params, graph: network.module(params).costs(graph))
        self._latest: WeakKeyDictionary[GroupEncoder, tuple] = WeakKeyDictionary()

    def score(self, params: Any, trust: Trust, encoder: Encoder, configs: np.ndarray) -> Scores:
        if isinstance(encoder, GroupEncoder):
            return self.table(params, trust, encoder).scores(configs)
        return self._score_blocks(params, self._blocks(encoder, configs))

    def bind(self, encoder: Encoder, configs: np.ndarray) -> Callable[[Any, Trust], Scores]:
        """For configs that are scored under many weights: their blocks are made once."""
        if isinstance(encoder, GroupEncoder):
            return lambda params, trust: self.score(params, trust, encoder, configs)
        blocks = list(self._blocks(encoder, configs))
        return lambda params, _: self._score_blocks(params, blocks)

    def table(self, params: Any, trust: Trust, encoder: GroupEncoder) -> CostTable:
        return CostTable.of(encoder, *self.learned(params, encoder), trust.of(encoder.program))

    def learned(self, params: Any, encoder: GroupEncoder) -> tuple[float, np.ndarray]:
        """The network's own log base cost and options' costs, before any trust is applied."""
        # Validation asks about one graph many times, and twice with the same weights.
        graph, used, output = self._latest.get(encoder, (None, None, None))
        if used is not params:
            choose = self._graph_shapes.choose
            graph = graph or buckets.pad(encoder.graph, choose(buckets.sizes_of(encoder.graph)))
            output = self._costs(params, graph)
            self._latest[encoder] = graph, params, output
        log_base, costs = output
        return float(log_base), np.asarray(costs, float)[: len(encoder.graph.owners)]

    def _blocks(
        self, encoder: NodeEncoder | TileEncoder, configs: np.ndarray
    ) -> Iterator[tuple[Block, int]]:
        while len(configs):
            block, count = encoder.block(configs)
            yield buckets.pad(block, self._block_shapes.choose(buckets.sizes_of(block))), count
            configs = configs[count:]

    def _score_blocks(self, params: Any, blocks: Iterable[tuple[Block, int]]) -> Scores:
        """The device scores one block while the host makes the next."""
        pending: list[tuple[jax.Array, int]] = []
        for block, count in blocks:
            if pending:
                pending[-1][0].block_until_ready()
            pending.append((self._scores(params, block), count))
        return np.concatenate([np.asarray(scores, float)[:count] for scores, count in pending])
