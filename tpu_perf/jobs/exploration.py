"""The size of each collection, and plots of its opcodes and runtimes."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from runkit.cli.console import progress_bar
from runkit.errors import UserError
from runkit.storage.files import replacing
from runkit.storage.outputs import plot_path
from runkit.storage.paths import local_path
from tpu_perf.data.collection import COLLECTIONS, SPLITS, kind_of, slug
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.data.schema import OPCODE_NAMES
from tpu_perf.data.source import find_files
from tpu_perf.distinct import distinct
from tpu_perf.results import Counts

OPCODES_SHOWN = 20
SECONDS_BINS = np.geomspace(1e-7, 1e3, 301)
SLOWDOWN_BINS = np.geomspace(1e-5, 1e3, 81)


def explore(
    data: str | Path | None = None,
    out: str | Path = "runs/explore",
    collections: tuple[str, ...] = COLLECTIONS,
) -> Counts:
    """Count what every split that is present holds, and plot its opcodes and runtimes.

    Args:
        data: The folder of TPUGraphs files. By default they are downloaded.
        out: The folder that receives a PNG for each collection.
        collections: Those to look for.

    Returns:
        Each collection's counts of graphs, nodes and configs, and the path of its `plot`.

    Raises:
        UserError: If there are no files, or one is damaged.
    """
    sizes, simulated, data, out = {}, False, data and local_path(data), local_path(out)
    for collection in collections:
        splits = find_files(data, collection, SPLITS, optional=SPLITS)
        files = [path for split in splits for path in split]
        if not files:
            continue
        counts, plot = _Statistics(), plot_path(out / f"{slug(collection)}.png")
        for path in progress_bar(files, desc=f"reading {collection}"):
            counts.add(path, collection)
        counts.draw(collection, plot)
        sizes[collection] = {**counts.sizes(), "plot": str(plot)}
        simulated |= counts.simulated
    if not sizes:
        raise UserError(f"{data}: has no .npz files of {', '.join(collections)}")
    return {"collections": sizes, "simulated": simulated}


class _Statistics:
    def __init__(self) -> None:
        self.nodes: list[int] = []
        self.configs, self.rows, self.simulated = 0, 0, False
        self.opcodes = np.zeros(len(OPCODE_NAMES), int)
        self.seconds = np.zeros(len(SECONDS_BINS) - 1, int)
        self.slowdowns = np.zeros(len(SLOWDOWN_BINS) - 1, int)

    def add(self, path: Path, collection: str) -> None:
        graph, configs = read_npz(path, kind_of(collection))
        self.nodes.append(len(graph.opcodes))
        self.configs += len(distinct(configs.values).examples)
        self.rows += len(configs.values)
        self.simulated |= graph.simulated
        self.opcodes += np.bincount(graph.opcodes, minlength=len(OPCODE_NAMES))
        if configs.labelled:
            seconds = configs.seconds
            self.seconds += _histogram(seconds, SECONDS_BINS)
            self.slowdowns += _histogram(seconds / seconds.min() - 1, SLOWDOWN_BINS)

    def sizes(self) -> dict[str, int | str]:
        return {
            "graphs": len(self.nodes),
            "mean_nodes": round(sum(self.nodes) / len(self.nodes)),
            "max_nodes": max(self.nodes),
            "configs_per_graph": round(self.configs / len(self.nodes)),
            "distinct_configs": self.configs,
            "rows": self.rows,
        }

    def draw(self, collection: str, path: Path) -> None:
        figure = Figure(figsize=(13, 4.2), layout="constrained")
        figure.suptitle(collection + " (simulated)" * self.simulated)
        opcodes, seconds, slowdowns = figure.subplots(1, 3)
        common = [code for code in np.argsort(self.opcodes)[-OPCODES_SHOWN:] if self.opcodes[code]]
        opcodes.barh([OPCODE_NAMES[code] for code in common], self.opcodes[common])
        opcodes.set(xlabel="nodes")
        for axes, counts, bins, label in (
            (seconds, self.seconds, SECONDS_BINS, "runtime (s)"),
            (slowdowns, self.slowdowns, SLOWDOWN_BINS, "runtime / the graph's best - 1"),
        ):
            axes.set(xlabel=label, ylabel="rows", xscale="log")
            if used := np.flatnonzero(counts).tolist():
                axes.stairs(counts[used[0] : used[-1] + 1], bins[used[0] : used[-1] + 2], fill=True)
            else:
                axes.set_title("no labels")
        with replacing(path) as partial:
            figure.savefig(partial, format="png", dpi=110)


def _histogram(values: np.ndarray, bins: np.ndarray) -> np.ndarray:
    return np.histogram(values.clip(bins[0], bins[-1]), bins)[0]
