"""Validation tau on the simulated collection when one default is changed."""

import tempfile
from pathlib import Path

from benchmarks.common import run, show
from tpu_perf.api import write_demo_collection

LAYOUT = [
    "",
    "--hops 1",
    "--context-rounds 0",
    "--layer gcn",
    "--layer sage",
    "--no-shape-features",
    "--loss hinge",
    "--config configs/paper_layout.toml --configs-per-graph 32",
]
TILE = ["", "--config configs/paper_tile.toml"]


def main(folder):
    variants = {"layout:xla:random": LAYOUT, "tile:xla": TILE}
    data = write_demo_collection(folder / "data", collections=list(variants))
    for collection, changes in variants.items():
        for number, change in enumerate(changes):
            flags = "--collection", collection, "--data", data, "--configs-per-graph", 128
            flags += (
                "--steps",
                1000,
                "--out",
                folder / f"{collection[:4]}-{number}",
                *change.split(),
            )
            result = run("tpu_perf.train", *flags, cache=folder / "cache").result
            show(
                f"{collection}, simulated",
                change=change,
                tau=result["kendall_tau"],
                seconds=result["seconds"],
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
