"""Numbers the distinct states of a round of message passing, so that each is computed once.

A node's vector after a round depends only on its own state and on the states that reach it from
each direction. Wherever those agree, in another config or at another node, the vector is the same.
The numbering is a step of Weisfeiler-Lehman colour refinement.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt64
from scipy import sparse

from tpu_perf.distinct import distinct

DIRECTIONS = 2


class Round(NamedTuple):
    """The graph from the states of one round to those of the next.

    New state 0 is a spare that no node has, so every array can be padded with zeros. An edge's
    ends are `state * DIRECTIONS + direction`, which keeps the two directions apart.
    """

    own: Int[np.ndarray, " states"]
    """The state that each new state's node had before the round."""
    senders: Int[np.ndarray, " edges"]
    receivers: Int[np.ndarray, " edges"]
    gcn_weights: Float[np.ndarray, " edges"]


class Neighbours:
    """Who sends a message to whom. Direction 0 follows the data; direction 1 runs against it."""

    def __init__(
        self, nodes: int, senders: np.ndarray, receivers: np.ndarray, directions: np.ndarray
    ) -> None:
        order = np.argsort(receivers, kind="stable")
        self.senders, self.directions = senders[order], directions[order]
        self.receivers = receivers[order]
        self.degrees = np.bincount(receivers, minlength=nodes)
        self._starts = np.cumsum(self.degrees) - self.degrees

    @classmethod
    def both_ways(cls, nodes: int, edges: Int[np.ndarray, "edges 2"]) -> "Neighbours":
        consumers, producers = edges.T
        directions = np.repeat([0, 1], len(edges))
        return cls(nodes, np.r_[producers, consumers], np.r_[consumers, producers], directions)

    def incoming(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each edge into `nodes`: its receiver's position in `nodes`, and its own number."""
        positions, offsets = expand(self.degrees[nodes])
        return positions, self._starts[nodes][positions] + offsets

    def around(self, nodes: np.ndarray) -> np.ndarray:
        """`nodes` and all that send to them."""
        reached = np.zeros(len(self.degrees), bool)
        reached[nodes] = reached[self.senders[self.incoming(nodes)[1]]] = True
        return np.flatnonzero(reached)

    @cached_property
    def hash_matrix(self) -> sparse.csr_array:
        """Sums the hashes of a node and its senders, with a multiplier for each direction."""
        every = np.arange(len(self.degrees))
        multipliers = _hashes(np.arange(-DIRECTIONS - 2, -1)) | np.uint64(1)
        weights = multipliers[np.r_[self.directions, np.full(len(every), DIRECTIONS)]]
        ends = np.r_[self.receivers, every], np.r_[self.senders, every]
        return sparse.csr_array((weights, ends), shape=(len(every), len(every)))


def expand(counts: Int[np.ndarray, " groups"]) -> tuple[np.ndarray, np.ndarray]:
    """For groups of the given sizes laid end to end: each item's group and its place within it."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def refine(
    states: Int[np.ndarray, "nodes configs"],
    neighbours: Neighbours,
    nodes: np.ndarray | None = None,
) -> tuple[Int[np.ndarray, "chosen configs"], Round]:
    """The states of `nodes` (default: all) after one more round, and the graph that computes them.

    For GCN, states must tell nodes of different degrees apart. Two states are taken as equal when
    their 64-bit keys are; among a million states a false match has odds below one in a million.
    """
    hash_matrix = neighbours.hash_matrix if nodes is None else neighbours.hash_matrix[nodes]
    keys = hash_matrix @ _hashes(np.arange(states.max() + 1))[states]
    ids, examples = distinct(keys.ravel())
    rows, configs = np.divmod(examples, keys.shape[1])
    at = rows if nodes is None else nodes[rows]

    new_states, edges = neighbours.incoming(at)
    senders, directions = neighbours.senders[edges], neighbours.directions[edges]
    degree_products = (neighbours.degrees[senders] + 1) * (neighbours.degrees[at[new_states]] + 1)
    return (ids + 1).reshape(keys.shape), Round(
        own=np.r_[0, states[at, configs]].astype(np.int32),
        senders=(states[senders, configs[new_states]] * DIRECTIONS + directions).astype(np.int32),
        receivers=((new_states + 1) * DIRECTIONS + directions).astype(np.int32),
        gcn_weights=(degree_products**-0.5).astype(np.float32),
    )


def _hashes(numbers: np.ndarray) -> UInt64[np.ndarray, " numbers"]:
    """A fixed pseudo-random hash for each number: the SplitMix64 generator."""
    hashes = (numbers + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes = (hashes ^ hashes >> np.uint64(shift)) * np.uint64(multiplier)
    return hashes
