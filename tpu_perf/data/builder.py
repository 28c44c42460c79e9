"""The tensorflow-datasets builder that turns a split's files into compact records.

A file becomes one record for its graph, then one for each block of its distinct configs.
"""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds
from jaxtyping import Float, Int, Shaped
from safetensors import numpy as safetensors

from runkit.cli.console import progress_bar
from runkit.prefetch import prefetch
from tpu_perf.data.collection import COLLECTIONS, kind_of, slug
from tpu_perf.data.graph import Configs, Graph, LayoutOptions, target_seconds
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.distinct import distinct, mean_by_id

BLOCK_CONFIGS = 1024
FILES_PER_SHARD = {"layout": 1, "tile": 256}  # TFDS holds a whole shard in memory.
_READERS = min(4, os.cpu_count() or 1)


class ConfigBlock(NamedTuple):
    """A random sample of a file's distinct configs, with every row that measured one of them."""

    values: Shaped[np.ndarray, "distinct columns"]
    config_of_row: Int[np.ndarray, " rows"]
    runtimes: Int[np.ndarray, " rows"]
    normalizers: Int[np.ndarray, " rows"]

    def merged_seconds(self) -> Float[np.ndarray, " distinct"]:
        return mean_by_id(target_seconds(self.runtimes, self.normalizers), self.config_of_row)


class GraphEntry(NamedTuple):
    """A line of the dataset's table of contents."""

    name: str
    record: int
    blocks: int
    configs: int
    simulated: bool


class Tpugraphs(tfds.core.ShardBasedBuilder):
    """One labelled split of a TPUGraphs collection."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=slug(name)) for name in COLLECTIONS)

    def __init__(self, collection: str, split: str, files: Sequence[Path], data_dir: Path) -> None:
        self._kind, self._split, self._files = kind_of(collection), split, files
        super().__init__(data_dir=data_dir, config=slug(collection), file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="XLA graphs with tile or layout configs and their runtimes.",
            homepage="https://github.com/google-research-datasets/tpu_graphs",
            features=tfds.features.FeaturesDict({"name": np.str_, "arrays": np.object_}),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list]:
        read = prefetch(self._read, self._files, ahead=_READERS, threads=_READERS)
        bar = progress_bar(read, desc=f"preparing {self._split}", total=len(self._files))
        files = iter(bar)
        contents: list[GraphEntry] = []
        self.info.metadata["graphs"] = contents

        def shard(size: int) -> Iterator[tuple[int, dict[str, Any]]]:
            for _, (graph, blocks) in zip(range(size), files, strict=False):
                first = contents[-1].record + contents[-1].blocks + 1 if contents else 0
                configs = sum(len(block.values) for block in blocks)
                contents.append(
                    GraphEntry(graph.name, first, len(blocks), configs, graph.simulated)
                )
                records = [_graph_arrays(graph), *(block._asdict() for block in blocks)]
                for key, arrays in enumerate(records, first):
                    yield key, {"name": graph.name, "arrays": safetensors.save(arrays)}

        size = FILES_PER_SHARD[self._kind]
        return {self._split: [partial(shard, size) for _ in range(0, len(self._files), size)]}

    def _read(self, path: Path) -> tuple[Graph, list[ConfigBlock]]:
        graph, configs = read_npz(path, self._kind, labelled=True)
        return graph, split_into_blocks(configs)


def split_into_blocks(configs: Configs) -> list[ConfigBlock]:
    """Deal the distinct configs at random into blocks of nearly equal size."""
    ids, examples = distinct(configs.values)
    count = -(-len(examples) // BLOCK_CONFIGS)
    order = np.random.default_rng(0).permutation(len(examples))
    place, block_of_row = np.divmod(np.argsort(order)[ids], count)
    rows_by_block = np.split(
        np.argsort(block_of_row, kind="stable"), np.cumsum(np.bincount(block_of_row))[:-1]
    )
    return [
        ConfigBlock(
            configs.values[examples[order[block::count]]],
            place[rows].astype(np.int32),
            configs.runtimes[rows],
            configs.normalizers[rows],
        )
        for block, rows in enumerate(rows_by_block)
    ]


def _graph_arrays(graph: Graph) -> dict[str, np.ndarray]:
    arrays = {"features": graph.features, "opcodes": graph.opcodes, "edges": graph.edges}
    arrays |= graph.options._asdict() if graph.options else {}
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def graph_from_arrays(entry: GraphEntry, arrays: dict[str, np.ndarray]) -> Graph:
    features, opcodes, edges = (arrays.pop(name) for name in ("features", "opcodes", "edges"))
    options = LayoutOptions(**arrays) if arrays else None
    return Graph(entry.name, features, opcodes, edges, options, entry.simulated)
