"""A network for either kind of data, as a pure function of its weights."""

from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph, Kind, LayoutOptions
from tpu_perf.model.grouped.encoder import GroupBlock, GroupEncoder
from tpu_perf.model.grouped.network import GroupNetwork
from tpu_perf.model.per_node.network import NodeBlock, NodeEncoder, NodeNetwork
from tpu_perf.model.tile import TileBlock, TileEncoder, TileNetwork
from tpu_perf.settings import ModelSettings

type Block = GroupBlock | NodeBlock | TileBlock
type Encoder = GroupEncoder | NodeEncoder | TileEncoder


def trainable(network_params: Any) -> dict[str, Any]:
    """What a run trains and stores: the network, and how sharply the loss reads its scores."""
    return {"network": network_params, "sharpness": np.zeros((), np.float32)}


class Network:
    """Chooses the encoder and the module that suit a kind of data and the settings."""

    def __init__(self, kind: Kind, settings: ModelSettings, seed: int = 0) -> None:
        self.kind, self.settings = kind, settings
        self.is_grouped = kind == "layout" and settings.network == "groups"
        like: Any = self._smallest_block()
        build = TileNetwork if kind == "tile" else GroupNetwork if self.is_grouped else NodeNetwork
        self._structure, state = nnx.split(build(like, settings, np.random.default_rng(seed)))
        self.initial_params = nnx.to_pure_dict(state)

    def encoder(self, graph: Graph, frequency: bool = False) -> Encoder:
        """`frequency` allows a group network that has learned frequencies to use them."""
        if self.is_grouped:
            frequency = frequency and bool(self.settings.candidate_frequency)
            return GroupEncoder(graph, self.settings, frequency)
        return (NodeEncoder if self.kind == "layout" else TileEncoder)(graph, self.settings)

    def module(self, params: Any) -> Any:
        return nnx.merge(self._structure, params)

    def scores(self, params: Any, block: Block) -> Float[Array, " configs"]:
        """The logarithm of each config's cost: lower is faster."""
        return self.module(params)(block)

    def _smallest_block(self) -> Block:
        """The layers take their input widths from a block, so no table of widths can go stale."""
        layouts = np.full((1, schema.LAYOUT_SLOTS), -1, np.int8)
        options = LayoutOptions(np.array([1]), np.array([1]), layouts, np.ones(1))
        features = np.zeros((2, schema.NODE_FEATURES), np.float32)
        graph = Graph("", features, np.zeros(2, np.uint8), np.array([[1, 0]]), options)
        columns = 1 if self.kind == "layout" else schema.TILE_FEATURES
        return self.encoder(graph).block(np.zeros((1, columns), np.uint8), 1)[0]
