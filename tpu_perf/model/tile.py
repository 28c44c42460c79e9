"""The tile network: it encodes a kernel once, then scores each config with a small MLP."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from tpu_perf.data import schema
from tpu_perf.data.graph import Graph
from tpu_perf.model.context import Context, ContextEncoder, number_context
from tpu_perf.model.features import Features, join, signed_log, transfer_seconds
from tpu_perf.model.layers import Dense, Head, rms_norm
from tpu_perf.settings import ModelSettings

MAX_CONFIGS = 1 << 15
_LIST_COLUMNS = 8
_KERNEL, _OUTPUT = 0, 1
_REGISTER = np.array([schema.LANES, schema.SUBLANES, 1, 1, 1, 1])


class TileBlock(NamedTuple):
    context: Context
    states: Int[np.ndarray, " nodes"]
    is_node: Float[np.ndarray, " nodes"]
    log_seconds: Float[np.ndarray, ""]
    """A rough cost of the kernel, to which the network adds."""
    configs: Features


class TileEncoder:
    def __init__(self, graph: Graph, settings: ModelSettings) -> None:
        nodes = np.arange(len(graph.opcodes))
        self._context, self._states = number_context(graph, nodes, settings)
        self._log_seconds = np.array(np.log(transfer_seconds(2 * graph.bytes.max())), np.float32)
        self._extents = _tiled_extents(graph) if settings.shape_features else None

    def block(self, configs: np.ndarray, length: int | None = None) -> tuple[TileBlock, int]:
        """A block of `length` rows, and how many leading `configs` fitted into it."""
        length = length or next(
            n for n in (256, 4096, MAX_CONFIGS) if n >= len(configs[:MAX_CONFIGS])
        )
        configs = configs[:length]
        columns = [signed_log(configs) / 4]
        if self._extents is not None:
            lists = configs.reshape(len(configs), -1, _LIST_COLUMNS)[:, :, : schema.MAX_RANK]
            columns += [_tiling(lists[:, at], self._extents[at]) for at in (_KERNEL, _OUTPUT)]
        features = np.pad(join(*columns), ((0, length - len(configs)), (0, 0)), mode="edge")
        is_node = np.ones(len(self._states), np.float32)
        block = TileBlock(self._context, self._states, is_node, self._log_seconds, features)
        return block, len(configs)


def _tiled_extents(graph: Graph) -> Float[np.ndarray, "2 ranks 6"]:
    """The tensors that the kernel and output bounds probably tile, for bounds of each rank.

    The files do not say. The guesses are the convolution's second operand, and the convolution or
    else the largest root. Sizes are in registers, most minor axis first.
    """
    sizes = np.take_along_axis(graph.dimensions, graph.layouts, axis=1)
    extents = np.where(graph.layouts < 0, 1, np.ceil(np.maximum(sizes, 1) / _REGISTER))
    is_convolution = graph.opcodes == schema.OPCODE["convolution"]
    consumers, producers = graph.edges.T
    is_kernel = np.arange(len(extents)) == producers[is_convolution[consumers]].max(initial=-1)
    output_priority = 2 * is_convolution + (graph.features[:, schema.IS_ROOT] > 0)
    guesses = np.ones((2, schema.MAX_RANK + 1, schema.MAX_RANK))
    for at, priority in ((_KERNEL, is_kernel), (_OUTPUT, output_priority)):
        order = np.lexsort([graph.elements, priority])[::-1]
        ranks, first = np.unique(graph.ranks[order], return_index=True)
        guesses[at, ranks] = extents[order[first]]
    return guesses


def _tiling(bounds: Float[np.ndarray, "configs 6"], extents: np.ndarray) -> Features:
    """How many steps the bounds take along each axis, and how much of the last is wasted."""
    ranks = np.count_nonzero(bounds, axis=1)
    reverse = ranks[:, None] - 1 - np.arange(schema.MAX_RANK)
    bounds = np.where(reverse < 0, 1, np.maximum(np.take_along_axis(bounds, reverse, axis=1), 1))
    extents = np.maximum(extents[ranks], bounds)
    steps = np.ceil(extents / bounds)
    columns = np.log2(bounds) / 2, np.log2(steps) / 2, 4 * np.log2(steps * bounds / extents)
    return join(*columns, *(column.sum(axis=1) / 2 for column in columns))


class TileNetwork(nnx.Module):
    def __init__(self, like: TileBlock, settings: ModelSettings, rng: np.random.Generator) -> None:
        width = 2 * settings.width
        self.context = ContextEncoder(like.context, settings, rng)
        self.kernel = Dense(2 * settings.width + 1, width, settings, rng)
        self.config = Dense(like.configs.shape[1], width, settings, rng)
        self.layers = nnx.List([Dense(width, width, settings, rng) for _ in range(2)])
        self.head = Head(width, rng)

    def __call__(self, block: TileBlock) -> Float[Array, " configs"]:
        """The logarithm of each config's cost."""
        nodes, is_node = self.context(block.context)[block.states], block.is_node[:, None]
        count = is_node.sum()
        mean = (nodes * is_node).sum(axis=0) / count
        peak = jnp.where(is_node > 0, nodes, -jnp.inf).max(axis=0)
        kernel = self.kernel(jnp.concatenate([mean, peak, jnp.log(count)[None]]))
        hidden = kernel + self.config(jnp.asarray(block.configs))
        for layer in self.layers:
            hidden += layer(jax.nn.silu(rms_norm(hidden)))
        return block.log_seconds + self.head(hidden)
