"""Reads, validates and writes one TPUGraphs file."""

import zipfile
from pathlib import Path

import numpy as np

from runkit.storage.files import replacing
from runkit.storage.paths import local_path
from tpu_perf.data import schema
from tpu_perf.data.graph import Configs, Graph, Kind, LayoutOptions
from tpu_perf.data.reading.archive import Archive, AtMost, open_archive
from tpu_perf.data.reading.options import read_options
from tpu_perf.data.reading.ties import tied_groups

NODES = AtMost(500_000, "nodes")
EDGES = AtMost(5_000_000, "edges")
CONFIGS = AtMost(2_000_000, "configs")
CONFIGURABLE = AtMost(20_000, "configurable nodes")
MAX_CHOICES = 1_000_000_000

_CONFIG_KEY: dict[Kind, str] = {"layout": "node_config_feat", "tile": "config_feat"}


def read_npz(
    path: str | Path, kind: Kind | None = None, *, labelled: bool = False
) -> tuple[Graph, Configs]:
    """Read and validate one TPUGraphs file.

    Args:
        path: The .npz file.
        kind: "layout" or "tile", if the file must be of one kind.
        labelled: Whether it must have runtimes.

    Returns:
        The graph, and all of the file's configs with their runtimes.

    Raises:
        UserError: If the file is damaged, over a limit, or not what was asked for.
    """
    with open_archive(path := local_path(path)) as archive:
        kind = _kind_of(archive, kind)
        runtimes, normalizers = _read_labels(archive, kind)
        if labelled and not runtimes.any():
            raise archive.error("has no labels (every runtime is 0); use a labelled split")
        features = _read_features(archive)
        nodes = len(features)
        opcodes = archive.integers("node_opcode", (nodes,))
        opcodes[(opcodes < 0) | (opcodes >= len(schema.OPCODE_NAMES))] = schema.OPCODE["unknown"]
        edges = _read_node_numbers(archive, "edge_index", (EDGES, 2), nodes)
        if kind == "layout":
            configurable = _read_configurable(archive, nodes, len(runtimes))
            options, values = read_options(archive, configurable, len(runtimes))
            groups = tied_groups(values, within=options.sizes)
        else:
            bounds = archive.numbers("config_feat", (len(runtimes), schema.TILE_FEATURES))
            options, groups, values = None, None, _as_float32(archive, "config_feat", bounds)
        simulated = "simulated" in archive
    graph = Graph(path.stem, features, opcodes.astype(np.uint8), edges, options, simulated, groups)
    return graph, Configs(values, runtimes, normalizers)


def graph_of(arrays: dict[str, np.ndarray], options: LayoutOptions | None) -> Graph:
    """From arrays that this package made, which need no checks."""
    features = _with_marked_padding(arrays["node_feat"].copy())
    return Graph(
        "", features, arrays["node_opcode"], arrays["edge_index"].astype(np.int32), options
    )


def write_npz(path: str | Path, arrays: dict[str, np.ndarray], comment: bytes = b"") -> None:
    """Write a compressed .npz file, whole or not at all.

    Args:
        path: Any file that is there is replaced.
        arrays: By name, as `featurize` returns them.
        comment: For the zip archive.

    Raises:
        UserError: If the file cannot be written.
    """
    with replacing(local_path(path)) as partial, partial.open("w+b") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = comment


def _kind_of(archive: Archive, wanted: Kind | None) -> Kind:
    found = [kind for kind, key in _CONFIG_KEY.items() if key in archive]
    if wanted and found and wanted not in found:
        raise archive.error(
            f"holds {found[0]} data, but this run or collection is for {wanted} data"
        )
    return wanted or (found[0] if found else "layout")


def _read_labels(archive: Archive, kind: Kind) -> tuple[np.ndarray, np.ndarray]:
    runtimes = archive.integers("config_runtime", (CONFIGS,))
    if len(runtimes) == 0:
        raise archive.error("has no configs")
    if runtimes.any() and runtimes.min() <= 0:
        raise archive.error(f"config_runtime is not positive in row {runtimes.argmin()}")
    if kind == "layout" or not runtimes.any():
        return runtimes, np.ones_like(runtimes)
    normalizers = archive.integers("config_runtime_normalizers", runtimes.shape)
    if normalizers.min() <= 0:
        row = normalizers.argmin()
        raise archive.error(f"config_runtime_normalizers is not positive in row {row}")
    return runtimes, normalizers


def _read_features(archive: Archive) -> np.ndarray:
    stored = archive.numbers("node_feat", (NODES, schema.NODE_FEATURES))
    features = _as_float32(archive, "node_feat", stored)
    if len(features) == 0:
        raise archive.error("has no nodes")
    return _with_marked_padding(features)


def _with_marked_padding(features: np.ndarray) -> np.ndarray:
    """The files pad layouts with 0, which is also an axis. Configs pad with -1."""
    ranks = np.count_nonzero(features[:, schema.DIMENSIONS], axis=1)
    features[:, schema.LAYOUT][np.arange(schema.MAX_RANK) >= ranks[:, None]] = -1
    return features


def _as_float32(archive: Archive, key: str, array: np.ndarray) -> np.ndarray:
    if array.dtype != np.float32 and (abs(array) > np.finfo(np.float32).max).any():
        raise archive.error(f"{key} holds values too large for float32")
    return np.ascontiguousarray(array, np.float32)


def _read_node_numbers(archive: Archive, key: str, shape: tuple, nodes: int) -> np.ndarray:
    numbers = archive.integers(key, shape)
    outside = numbers[(numbers < 0) | (numbers >= nodes)]
    if len(outside):
        raise archive.error(f"{key} is out of range: node {outside[0]} in a graph of {nodes} nodes")
    return numbers.astype(np.int32)


def _read_configurable(archive: Archive, nodes: int, rows: int) -> np.ndarray:
    configurable = _read_node_numbers(archive, "node_config_ids", (CONFIGURABLE,), nodes)
    if len(configurable) == 0:
        raise archive.error("has no configurable nodes, so there is nothing to rank")
    if len(np.unique(configurable)) < len(configurable):
        raise archive.error("node_config_ids lists a node twice")
    if rows * len(configurable) > MAX_CHOICES:
        raise archive.error(
            f"has {rows:,} configs of {len(configurable):,} nodes; the limit on their product is "
            f"{MAX_CHOICES:,}, so split the file"
        )
    return configurable
