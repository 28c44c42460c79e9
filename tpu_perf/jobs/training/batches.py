"""Training batches, as a function of the seed and the step alone."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
from cachetools import LRUCache, cached
from jaxtyping import Int

from runkit.cli.console import progress_bar
from runkit.distributed import hosts
from tpu_perf.data.collection import is_searched
from tpu_perf.data.prepared import PreparedGraph
from tpu_perf.model import buckets
from tpu_perf.model.grouped.encoder import GroupEncoder
from tpu_perf.model.network import Block, Encoder, Network
from tpu_perf.model.per_node.network import NodeEncoder
from tpu_perf.ranking.losses import Labels

CACHE_BYTES = 256 << 20
"""A small collection's blocks all fit, and are numbered once in the whole run."""
SPACING = 2
"""A group comes back about every `SPACING * reuse` steps, not straight away."""


class Example(NamedTuple):
    block: Block
    order: Int[np.ndarray, " configs"]
    """A fresh shuffle of the block's configs, which makes new lists and breaks ties at random."""
    labels: Labels


def encoders_of(prepared: PreparedGraph, network: Network) -> list[Encoder]:
    """The graph's encoder, and then one from the graph alone if the first uses frequencies."""
    graph = prepared.graph()
    encoder = network.encoder(graph, frequency=is_searched(prepared.collection))
    if isinstance(encoder, GroupEncoder) and encoder.uses_frequency:
        return [encoder, network.encoder(graph, frequency=False)]
    return [encoder]


class Batches:
    """Draws groups of graphs of one bucket, each with a block, and uses each group `reuse` times.

    Every graph is equally likely however many configs it has, as in the metrics. One with
    frequencies is drawn both with and without them. Every host makes the same draws and pads its
    share to the same shape, without asking the others.
    """

    def __init__(
        self,
        graphs: Sequence[PreparedGraph],
        network: Network,
        *,
        size: int,
        length: int,
        reuse: int,
        seed: int,
    ) -> None:
        self._size, self._length = size, length
        self._reuse, self._seed = reuse, seed
        self._share = hosts.share(size)
        parts = sum(-(-graph.entry.configs // length) for graph in graphs)
        self.steps_per_epoch = -(-parts * reuse // size)
        """Steps that draw as many distinct configs as the collection has, `reuse` times each."""
        self._graphs, self.encoders = zip(
            *(
                (graph, encoder)
                for graph in progress_bar(graphs, desc="encoding")
                for encoder in encoders_of(graph, network)
            ),
            strict=True,
        )
        # Only the rounds that see the configs make one block of a graph larger than another.
        self._sizes_vary = isinstance(self.encoders[0], NodeEncoder) and network.settings.hops > 0
        self._numbered = cached(LRUCache(CACHE_BYTES, _bytes))(self._number)
        self._group = lru_cache(SPACING * reuse + 1)(self._draw_group)

        indices = progress_bar(range(len(self._graphs)), desc="planning shapes")
        blocks = (self._numbered(index, 0, 0)[0] for index in indices)
        samples, work = zip(
            *((buckets.sizes_of(b), buckets.work_of(b)) for b in blocks), strict=True
        )
        self.shapes = buckets.plan(samples, work)
        holds = (np.array(self.shapes) >= np.array(samples)[:, None]).all(axis=2)
        self._bucket_of = holds.argmax(axis=1)

    def __call__(self, step: int) -> Example:
        turn, lane = divmod(step, self._reuse)
        blocks, labels = self._group(turn + SPACING * lane)
        rng = np.random.default_rng([self._seed, 1, step])
        keys = rng.random((self._size, self._length))[self._share] + ~labels.is_config
        order = np.argsort(keys, axis=1).astype(np.int32)
        return Example(blocks, order, Labels(*(np.take_along_axis(x, order, 1) for x in labels)))

    def _draw_group(self, number: int) -> tuple[Block, Labels]:
        rng = np.random.default_rng([self._seed, 0, number])
        bucket = rng.choice(self._bucket_of)
        members = np.resize(rng.permutation(np.flatnonzero(self._bucket_of == bucket)), self._size)
        drawn = []
        for index in members.tolist():
            entry = self._graphs[index].entry
            parts = -(-entry.configs // (entry.blocks * self._length))
            drawn.append((index, *rng.integers([entry.blocks, parts]).tolist()))
        shape = self.shapes[bucket]
        if self._sizes_vary:  # Any host's block may outgrow the bucket, so each host numbers all.
            numbered = [self._numbered(*draw) for draw in drawn]
            needed = np.max([buckets.sizes_of(block) for block, _ in numbered], axis=0)
            shape, own = buckets.from_plan(self.shapes[bucket:], needed), numbered[self._share]
        else:
            own = [self._numbered(*draw) for draw in drawn[self._share]]
        blocks, labels = zip(*own, strict=True)
        return buckets.stack(blocks, shape), jax.tree.map(lambda *xs: np.stack(xs), *labels)

    def _number(self, index: int, block: int, part: int) -> tuple[Block, Labels]:
        stored = self._graphs[index].block(block)
        # The last part wraps round, so that every part is full.
        rows = np.roll(np.arange(len(stored.values)), -part * self._length)[: self._length]
        numbered, count = self.encoders[index].block(stored.values[rows], self._length)
        return numbered, Labels.of(stored.merged_seconds()[rows[:count]], self._length)


def _bytes(tree: object) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
