"""Writes the demo collection as TPUGraphs files, each marked as simulated."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runkit.errors import UserError
from tpu_perf.data import schema
from tpu_perf.data.collection import COLLECTIONS, SPLITS, kind_of, npz_files, split_folder
from tpu_perf.data.npz import write_npz
from tpu_perf.data.simulated import layouts, programs, tiles
from tpu_perf.data.simulated.programs import Program, graph_arrays

PREFIX = "simulated_"
NOISE = 0.003
"""The standard deviation of a measurement's logarithm."""
GENERATIONS = 8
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
    """Write `graphs` programs for train, valid and test. Unlike Kaggle's, test has labels."""
    folder = Path(folder)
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


def _layout_file(program: Program, configs: int, evolve: bool) -> dict[str, np.ndarray]:
    rng = program.rng
    options = layouts.layout_options(program)
    sizes = [len(table) for table in options.values()]

    def chosen(choices: np.ndarray) -> dict[int, np.ndarray]:
        return {
            node: options[node][column] for node, column in zip(options, choices.T, strict=True)
        }

    choices = rng.integers(0, sizes, (configs, len(sizes)))
    if evolve:  # As in the `default` collections, later rows are mutants of the best so far.
        size = -(-configs // GENERATIONS)
        for start in range(size, configs, size):
            best = np.argsort(layouts.layout_seconds(program, chosen(choices[:start])))[:8]
            children = choices[start : start + size]
            parents = choices[rng.choice(best, len(children))]
            np.copyto(children, parents, where=rng.random(children.shape) > 0.15)
    config = chosen(choices)
    return graph_arrays(program) | {
        "node_config_ids": np.array(list(options), np.int64),
        "node_config_feat": np.stack(list(config.values()), axis=1, dtype=np.float32).reshape(
            configs, len(options), schema.LAYOUT_SLOTS
        ),
        "config_runtime": _measure(layouts.layout_seconds(program, config), rng),
    }


def _tile_file(program: Program, configs: int) -> dict[str, np.ndarray]:
    tiles.kernel(program)
    bounds = tiles.tile_candidates(program, configs)
    seconds = tiles.tile_seconds(program, bounds)
    return graph_arrays(program) | {
        "config_feat": tiles.tile_features(bounds),
        "config_runtime": _measure(seconds, program.rng),
        "config_runtime_normalizers": _measure(np.full(configs, seconds[0]), program.rng),
    }


def _measure(seconds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.rint(seconds * 1e9 * rng.lognormal(0, NOISE, len(seconds))).astype(np.int64)
