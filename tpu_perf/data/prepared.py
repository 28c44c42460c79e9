"""Prepares a split once, and reads its graphs and blocks in any order."""

import hashlib
import logging
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from filelock import FileLock
from safetensors import numpy as safetensors

from runkit.files import cache_root, write_failure
from tpu_perf.data.archive import open_archive
from tpu_perf.data.builder import Block, GraphEntry, Tpugraphs, graph_from_arrays
from tpu_perf.data.graph import Graph

_READING = threading.Lock()  # The input thread and validation share the readers.


@dataclass(frozen=True, eq=False)
class PreparedGraph:
    """A handle on one graph of a prepared split. It holds no arrays."""

    collection: str
    entry: GraphEntry
    records: Any

    def graph(self) -> Graph:
        return graph_from_arrays(self.entry, self._arrays(0))

    def block(self, number: int) -> Block:
        return Block(**self._arrays(1 + number))

    def _arrays(self, offset: int) -> dict[str, np.ndarray]:
        with _READING:
            record = self.records[self.entry.record + offset]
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
        builder = Tpugraphs(collection, split, files, folder)
        if not builder.is_prepared():
            # TFDS builds beside the final folder and renames; a killed build stays behind.
            shutil.rmtree(builder.data_path.parent, ignore_errors=True)
            offline = tfds.download.DownloadConfig(try_download_gcs=False)
            try:
                builder.download_and_prepare(download_config=offline)
            except RuntimeError as error:  # ArrayRecord's failures to write.
                raise write_failure(folder, error) from error
    records = builder.as_data_source(split=split)
    entries = [GraphEntry(*entry) for entry in builder.info.metadata["graphs"]]
    return [PreparedGraph(collection, entry, records) for entry in entries], identity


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
