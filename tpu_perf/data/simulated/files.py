"""Writes the demo collection as TPUGraphs files, each marked as simulated."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runkit.errors import UserError
from runkit.storage.paths import local_path
from tpu_perf.data import schema
from tpu_perf.data.collection import COLLECTIONS, SPLITS, kind_of, npz_files, split_folder
from tpu_perf.data.hlo.runs import tile_row
from tpu_perf.data.reading.npz import write_npz
from tpu_perf.data.simulated import layouts, programs, tiles
from tpu_perf.data.simulated.programs import Program, graph_arrays

PREFIX = "simulated_"
LAYOUT_NOISE, TILE_NOISE = 0.0004, 0.003
"""The standard deviation of a measurement's logarithm."""
TEMPERATURE = 0.002
"""The slowdown that a search usually accepts."""
KERNELS_PER_PROGRAM = 4

_FAMILIES = {
    "xla": (programs.resnet, programs.mlp, programs.unet, programs.transformer),
    "nlp": (programs.transformer,),
}


def write_demo_collection(
    folder: str | Path,
    *,
    seed: int = 0,
    graphs: tuple[int, int, int] = (40, 8, 12),
    configs: int = 1000,
    collections: Sequence[str] = COLLECTIONS,
) -> Path:
    """Write made-up programs, timed by a cost model. Unlike Kaggle's, the test split has labels.

    Args:
        folder: It receives `npz/`.
        seed: The same seed gives the same files.
        graphs: How many programs go in train, valid and test.
        configs: For each layout file. A tile file has a quarter as many.
        collections: Those to write.

    Returns:
        The folder, to give as `data`.

    Raises:
        UserError: If the folder holds real data.
    """
    folder = local_path(folder)
    for collection in collections:
        for split, count in zip(SPLITS, graphs, strict=True):
            target = split_folder(folder / "npz", collection, split)
            if any(not path.name.startswith(PREFIX) for path in npz_files(target)):
                raise UserError(f"{target}: holds real data; write the demo somewhere else")
            for index in range(count):
                rng = np.random.default_rng(
                    [seed, COLLECTIONS.index(collection), SPLITS.index(split), index]
                )
                for name, arrays in _files(collection, index, configs, rng).items():
                    path = target / f"{PREFIX}{split}{index}_{name}.npz"
                    write_npz(path, {"simulated": np.array(True)} | arrays)
    return folder


def _files(
    collection: str, index: int, configs: int, rng: np.random.Generator
) -> dict[str, dict[str, np.ndarray]]:
    def new_program() -> Program:
        return Program(rng, int(rng.choice([schema.FLOAT32, schema.BFLOAT16])))

    if kind_of(collection) == "tile":
        return {
            f"fusion_{kernel:x}": _tile_file(new_program(), max(2, configs // 4))
            for kernel in range(KERNELS_PER_PROGRAM)
        }
    _, source, search = collection.split(":")
    family = _FAMILIES[source][index % len(_FAMILIES[source])]
    program = new_program()
    family(program)
    return {f"{family.__name__}_{search}": _layout_file(program, configs, search == "default")}


def _layout_file(program: Program, configs: int, search: bool) -> dict[str, np.ndarray]:
    rng, groups = program.rng, layouts.tied_groups(program)
    base, sizes = layouts.base_seconds(program), [len(group.options) for group in groups]
    choices = (
        _searched(groups, base, configs, rng)
        if search
        else rng.integers(0, sizes, (configs, len(sizes)))
    )
    seconds = base + sum(g.seconds[column] for g, column in zip(groups, choices.T, strict=True))
    by_node = {
        node: group.options[column].reshape(configs, schema.LAYOUT_SLOTS)
        for group, column in zip(groups, choices.T, strict=True)
        for node in group.nodes
    }
    nodes = sorted(by_node)
    return graph_arrays(program) | {
        "node_config_ids": np.array(nodes, np.int64),
        "node_config_feat": np.stack([by_node[node] for node in nodes], axis=1, dtype=np.float32),
        "config_runtime": _measure(seconds, LAYOUT_NOISE, rng),
    }


def _searched(
    groups: Sequence[layouts.Group], base: float, configs: int, rng: np.random.Generator
) -> np.ndarray:
    """Each row changes one group of the last row that was kept. Slower rows are seldom kept."""
    parent = np.array([np.abs(group.seconds).argmin() for group in groups])
    choices = np.tile(parent, (configs, 1))
    for row, index in zip(choices[1:], rng.integers(len(groups), size=configs), strict=False):
        seconds, row[:] = groups[index].seconds, parent
        row[index] = (parent[index] + rng.integers(1, len(seconds))) % len(seconds)
        if seconds[row[index]] - seconds[parent[index]] < base * rng.exponential(TEMPERATURE):
            parent = row
    return rng.permutation(choices)


def _tile_file(program: Program, configs: int) -> dict[str, np.ndarray]:
    tiles.kernel(program)
    bounds = tiles.tile_candidates(program, configs)
    seconds = tiles.tile_seconds(program, bounds)
    default = np.full(configs, seconds[0])
    return graph_arrays(program) | {
        "config_feat": np.array([tile_row([], row, []) for row in bounds.tolist()], np.float32),
        "config_runtime": _measure(seconds, TILE_NOISE, program.rng),
        "config_runtime_normalizers": _measure(default, TILE_NOISE, program.rng),
    }


def _measure(seconds: np.ndarray, noise: float, rng: np.random.Generator) -> np.ndarray:
    return np.rint(seconds * 1e9 * rng.lognormal(0, noise, len(seconds))).astype(np.int64)
