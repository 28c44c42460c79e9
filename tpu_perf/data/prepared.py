"""Prepares a split once, and reads its graphs and blocks in any order."""

import hashlib
import logging
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from filelock import FileLock
from google.protobuf.json_format import ParseError
from safetensors import numpy as safetensors

from runkit.cli.console import say
from runkit.errors import UserError
from runkit.storage.files import write_failure
from runkit.storage.paths import cache_root
from tpu_perf.data.builder import (
    FILES_PER_SHARD,
    ConfigBlock,
    GraphEntry,
    Tpugraphs,
    graph_from_arrays,
)
from tpu_perf.data.collection import kind_of, slug
from tpu_perf.data.graph import Graph
from tpu_perf.data.reading.archive import open_archive
from tpu_perf.data.reading.ties import tied_groups

_READING = threading.Lock()  # The input thread and validation share the readers.
_DAMAGE = RuntimeError, ValueError, LookupError, FileNotFoundError, ParseError


@dataclass(frozen=True, eq=False)
class PreparedGraph:
    """A handle on one graph of a prepared split. It holds no arrays."""

    collection: str
    entry: GraphEntry
    records: Any
    folder: object

    def graph(self) -> Graph:
        graph = graph_from_arrays(self.entry, self._arrays(0))
        if (options := graph.options) is None:
            return graph
        # Ops that agree in a random block, and in their counts over the whole file, are tied.
        frequencies = np.zeros((len(options.nodes), options.sizes.max()), np.float32)
        frequencies[np.arange(options.sizes.max()) < options.sizes[:, None]] = options.frequency
        return replace(graph, groups=tied_groups(self.block(0).values, within=frequencies))

    def block(self, number: int) -> ConfigBlock:
        return ConfigBlock(**self._arrays(1 + number))

    def _arrays(self, offset: int) -> dict[str, np.ndarray]:
        try:
            with _READING:
                record = self.records[self.entry.record + offset]
        except _DAMAGE as error:
            raise UserError(f"{self.folder}: damaged ({error}); delete that folder") from None
        return safetensors.load(record["arrays"])


def fingerprint(files: Sequence[Path]) -> str:
    """Follows the files' names and contents, but not their dates or their folder."""
    digest = hashlib.sha256()
    for path in files:
        with open_archive(path) as archive:
            digest.update(repr((path.name, archive.checksums())).encode())
    return digest.hexdigest()[:16]


def prepare(collection: str, split: str, files: Sequence[Path]) -> tuple[list[PreparedGraph], str]:
    """The split's graphs, and the fingerprint of the files that they came from."""
    identity = fingerprint(files)
    root = os.environ.get("TPU_PERF_PREPARED") or cache_root() / "prepared"
    folder = Path(root) / f"{split}-{identity}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"), _quiet_tfds():
        try:
            return _opened(_built(collection, split, files, folder), collection, split), identity
        except _DAMAGE as error:
            say(f"{folder}: damaged ({type(error).__name__}), so it is prepared again")
            shutil.rmtree(folder / Tpugraphs.name / slug(collection))
            return _opened(_built(collection, split, files, folder), collection, split), identity


def _built(collection: str, split: str, files: Sequence[Path], folder: Path) -> Tpugraphs:
    builder = Tpugraphs(collection, split, files, folder)
    if not builder.is_prepared():
        # TFDS builds beside the final folder and renames; a killed build stays behind.
        shutil.rmtree(builder.data_path.parent, ignore_errors=True)
        offline = tfds.download.DownloadConfig(try_download_gcs=False)
        try:
            builder.download_and_prepare(download_config=offline)
        except RuntimeError as error:  # ArrayRecord's failures to write.
            raise write_failure(folder, error) from error
    return builder


def _opened(builder: Tpugraphs, collection: str, split: str) -> list[PreparedGraph]:
    """Reads a record of each shard, which a file that is cut or missing cannot give."""
    records = builder.as_data_source(split=split)
    entries = [GraphEntry(*entry) for entry in builder.info.metadata["graphs"]]
    for entry in entries[:: FILES_PER_SHARD[kind_of(collection)]]:
        records[entry.record + entry.blocks]
    return [PreparedGraph(collection, entry, records, builder.data_path) for entry in entries]


@contextmanager
def _quiet_tfds() -> Iterator[None]:
    """TFDS prints notices where results go, and warns that an unprepared dataset has no files."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stdout(None):
            yield
    finally:
        logger.setLevel(level)
