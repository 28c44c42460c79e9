"""TPUGraphs as `jraph.GraphsTuple`s, each graph with a fixed number of its configs.

nodes    features (nodes, 140), opcodes (nodes,), and for layouts:
         layouts (nodes, configs, 18), which are -1 at a node that is not configurable
edges    none; the senders are operands, and the receivers are their users
globals  ranks, log_seconds and is_config (graphs, configs), and for tiles:
         tiles (graphs, configs, 24)
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import jraph
import numpy as np

from runkit.errors import UserError
from tpu_perf.data import schema
from tpu_perf.data.collection import Split
from tpu_perf.data.graph import Graph
from tpu_perf.data.prepared import PreparedGraph, prepare
from tpu_perf.data.source import find_files
from tpu_perf.ranking.losses import Labels

MAX_CONFIGS = 1024


def as_graphs_tuple(
    graph: Graph, configs: np.ndarray, length: int, seconds: np.ndarray | None = None
) -> jraph.GraphsTuple:
    """One graph with up to `length` configs. With no `seconds`, the labels are all 0."""
    labels = Labels.of(np.ones(len(configs)) if seconds is None else seconds, length)
    configs = np.pad(configs, ((0, length - len(configs)), (0, 0)), mode="edge")
    nodes = {"features": graph.features, "opcodes": graph.opcodes.astype(np.int32)}
    overall = {name: column[None] for name, column in labels._asdict().items()}
    if options := graph.options:
        nodes["layouts"] = np.full((len(graph.opcodes), length, schema.LAYOUT_SLOTS), -1, np.int8)
        nodes["layouts"][options.nodes] = options.layouts[(options.starts + configs).T]
    else:
        overall["tiles"] = configs[None]
    users, operands = graph.edges.T
    counts = np.array([[len(graph.opcodes)], [len(users)]], np.int32)
    return jraph.GraphsTuple(nodes, None, users, operands, overall, *counts)


def padded(graphs: Sequence[jraph.GraphsTuple]) -> list[jraph.GraphsTuple]:
    """Each gets a padding graph, and all get one shape. Powers of two keep the shapes few."""
    nodes, edges = (
        max(256, 1 << max(int(getattr(graph, count).sum()) for graph in graphs).bit_length())
        for count in ("n_node", "n_edge")
    )
    return [jraph.pad_with_graphs(graph, nodes, edges, len(graph.n_node) + 1) for graph in graphs]


def draw_batch(
    graphs: Sequence[PreparedGraph], size: int, configs: int, rng: np.random.Generator
) -> jraph.GraphsTuple:
    """Random graphs, each with random distinct configs at their mean runtimes. It is not padded."""
    drawn = []
    for index in rng.integers(len(graphs), size=size):
        block = graphs[index].block(int(rng.integers(graphs[index].entry.blocks)))
        rows = rng.permutation(len(block.values))[:configs]
        seconds = block.merged_seconds()[rows]
        drawn.append(as_graphs_tuple(graphs[index].graph(), block.values[rows], configs, seconds))
    return jraph.batch_np(drawn)


def check_batch_shape(graphs: int, configs: int) -> None:
    if graphs < 1 or not 2 <= configs <= MAX_CONFIGS:
        raise UserError(f"a batch needs at least 1 graph, and 2 to {MAX_CONFIGS} configs for each")


def graph_batches(
    collection: str,
    data: str | Path | None = None,
    split: Split = "train",
    *,
    graphs: int = 4,
    configs: int = 32,
    seed: int = 0,
) -> Iterator[jraph.GraphsTuple]:
    """Draw random batches from a labelled split.

    Args:
        collection: Such as "layout:xla:default".
        data: The folder of TPUGraphs files. By default they are downloaded.
        split: It is prepared on first use.
        graphs: The real graphs in a batch.
        configs: The configs of each. `is_config` is false where a graph has too few.
        seed: The same seed gives the same batches.

    Returns:
        An endless iterator. The last graph of each batch is jraph's padding.

    Raises:
        UserError: If the batch's shape is out of range, or the split is missing or has no labels.
    """
    check_batch_shape(graphs, configs)
    prepared, _ = prepare(collection, split, *find_files(data, collection, [split]))
    rng = np.random.default_rng(seed)
    return (padded([draw_batch(prepared, graphs, configs, rng)])[0] for _ in itertools.count())
