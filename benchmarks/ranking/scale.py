"""Memory, disk and time on simulated data of layout:nlp:random's size.

A folder given as the argument keeps the generated files for the next time.
"""

import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
from isal import isal_zlib
from scipy.stats import norm

from benchmarks.common import LARGE_GRAPH, run, show
from benchmarks.ranking.large_files import write_large_file
from tpu_perf.api import read_npz

COLLECTION = "layout:nlp:random"
GRAPHS = {"train": 207, "valid": 20}
CONFIGS = 77_300
"""Per graph: 16 million in the training split."""


def generate(folder):
    graph, _ = read_npz(LARGE_GRAPH)
    files = {"one/layout/nlp/random/train/0.npz": (848, 100_000)}
    files["one/layout/nlp/random/valid/0.npz"] = (848, 1000)
    for split, count in GRAPHS.items():
        # Log-normal, with the real collection's range and mean of about 5,700 nodes.
        sizes = np.exp(5.1 + 0.85 * norm.ppf((np.arange(count) + 0.5) / count)).clip(34, 848)
        for index, size in enumerate(sizes):
            files[f"all/layout/nlp/random/{split}/{index}.npz"] = (int(size), CONFIGS)

    def write(seed, name):
        return write_large_file(folder / name, graph, *files[name], seed)

    # zlib would take half an hour over these 290 GB.
    fast_deflate = patch.multiple(zipfile, zlib=isal_zlib, crc32=isal_zlib.crc32)
    with fast_deflate, ThreadPoolExecutor(2) as pool:
        nodes = list(pool.map(write, range(len(files)), files))[2:]
    show("generated", mean_nodes=np.mean(nodes), gigabytes=gigabytes(folder))
    (folder / "generated").touch()


def gigabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e9


def main(folder, scratch):
    if not (folder / "generated").exists():
        generate(folder)
    for name in ("one", "all"):
        cache, flags = (
            scratch / f"cache-{name}",
            ("--collection", COLLECTION, "--data", folder / name),
        )
        done = run("tpu_perf.prepare", *flags, cache=cache)
        show(
            f"prepare {name}, simulated",
            **done.result,
            seconds=done.seconds,
            peak_gigabytes=done.peak_gigabytes,
            prepared_gigabytes=gigabytes(cache),
        )
    done = run("tpu_perf.train", *flags, "--out", scratch / "run", cache=cache)
    figures = "epochs", "steps", "seconds", "input_wait_fraction", "buckets", "kendall_tau"
    show(
        "train, simulated",
        **{key: done.result[key] for key in figures},
        command_seconds=done.seconds,
        peak_gigabytes=done.peak_gigabytes,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch), Path(scratch))
