"""A validated graph and its configs, in the compact form that the rest of the package uses."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from tpu_perf.data import schema

Kind = Literal["layout", "tile"]


class LayoutOptions(NamedTuple):
    """The distinct layouts that each configurable node takes in a file, node after node."""

    nodes: Int[np.ndarray, " configurable"]
    sizes: Int[np.ndarray, " configurable"]
    layouts: Int[np.ndarray, "options 18"]
    frequency: Float[np.ndarray, " options"]
    """The share of the file's raw rows in which the node takes this layout."""

    @property
    def starts(self) -> Int[np.ndarray, " configurable"]:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def owners(self) -> Int[np.ndarray, " options"]:
        return np.repeat(np.arange(len(self.nodes)), self.sizes)


@dataclass(frozen=True)
class Graph:
    name: str
    features: Float[np.ndarray, "nodes 140"]
    opcodes: Int[np.ndarray, " nodes"]
    edges: Int[np.ndarray, "edges 2"]
    """Rows of (consumer, producer)."""
    options: LayoutOptions | None
    """None for a tile kernel."""
    simulated: bool = False
    groups: Int[np.ndarray, " configurable"] | None = None
    """Configurable nodes that always change together share a number. None if no file ties any."""

    @property
    def kind(self) -> Kind:
        return "tile" if self.options is None else "layout"

    @cached_property
    def fingerprint(self) -> str:
        """Names the program, whatever its file is called and whichever configs that lists."""
        arrays = self.opcodes.astype(np.uint8), self.edges.astype(np.int32), self.dimensions
        return hashlib.sha256(b"".join(map(np.ndarray.tobytes, arrays))).hexdigest()[:16]

    @cached_property
    def dimensions(self) -> Float[np.ndarray, "nodes 6"]:
        """Sizes of the output's axes, and 0 beyond its rank."""
        return np.maximum(self.features[:, schema.DIMENSIONS], 0)

    @cached_property
    def ranks(self) -> Int[np.ndarray, " nodes"]:
        return np.count_nonzero(self.dimensions, axis=1)

    @cached_property
    def layouts(self) -> Int[np.ndarray, "nodes 6"]:
        """The layout that each node has before tuning, most minor axis first."""
        return self.features[:, schema.LAYOUT].clip(-1, schema.MAX_RANK - 1).astype(np.int8)

    @cached_property
    def elements(self) -> Float[np.ndarray, " nodes"]:
        return np.maximum(self.features[:, schema.ELEMENTS], 1).astype(np.float64)

    @cached_property
    def bytes(self) -> Float[np.ndarray, " nodes"]:
        element_bytes = self.features[:, schema.ELEMENT_TYPE] @ schema.ELEMENT_BYTES
        return self.elements * np.maximum(element_bytes, 1)


class Configs(NamedTuple):
    """Rows of a file. A layout row holds each configurable node's option; a tile row, 24 bounds."""

    values: Shaped[np.ndarray, "rows columns"]
    runtimes: Int[np.ndarray, " rows"]
    """Exact nanoseconds, or all 0 in a file without labels."""
    normalizers: Int[np.ndarray, " rows"]
    """The default tile's time beside each measurement; 1 for layouts."""

    @property
    def labelled(self) -> bool:
        return bool(self.runtimes.any())

    @property
    def seconds(self) -> Float[np.ndarray, " rows"]:
        return target_seconds(self.runtimes, self.normalizers)

    def take(self, rows: np.ndarray) -> "Configs":
        return Configs(*(column[rows] for column in self))


def target_seconds(runtimes: np.ndarray, normalizers: np.ndarray) -> Float[np.ndarray, " rows"]:
    """What is ranked, in float64: runtimes, less the drift that their normalizers show."""
    return runtimes / normalizers * (normalizers.mean() * 1e-9)
