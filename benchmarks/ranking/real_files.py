"""Fit on the real files whose programs are also trained on: AlexNet, and the tile kernels."""

import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

from benchmarks.common import TPUGRAPHS, run, show
from tpu_perf.api import read_npz
from tpu_perf.distinct import distinct, mean_by_id

FIGURES = "kendall_tau", "distinct_tau", "top5_error", "runtime_error", "steps", "best_step"


def train(folder, name, collection, data, *flags):
    flags = "--collection", collection, "--data", data, "--out", folder / name, *flags
    finished = run("tpu_perf.train", *flags, cache=folder / "cache")
    return {key: finished.result.get(key) for key in FIGURES} | {"seconds": finished.seconds}


def noise_ceiling():
    """Fits one cost per (node, layout) to AlexNet's validation rows themselves."""
    graph, configs = read_npz(TPUGRAPHS / "alexnet/npz/layout/xla/random/valid/alexnet.npz")
    chosen = np.eye(len(graph.options.layouts))[graph.options.starts + configs.values].sum(axis=1)
    runtimes = configs.seconds / configs.seconds.min()
    fitted = chosen @ np.linalg.lstsq(chosen, runtimes)[0]
    ids, examples = distinct(configs.values)
    means = mean_by_id(runtimes, ids)
    show(
        "alexnet-ceiling",
        kendall_tau=kendalltau(fitted, runtimes).statistic,
        distinct_tau=kendalltau(fitted[examples], means).statistic,
        residual=np.std(runtimes - fitted),
        noise_between_repeats=np.sqrt(
            np.sum((runtimes - means[ids]) ** 2) / (len(ids) - len(means))
        ),
    )


def main(folder):
    noise_ceiling()
    alexnet = "layout:xla:random", TPUGRAPHS / "alexnet"
    for name, arguments in {
        "alexnet": alexnet,
        "alexnet-bfloat16": (*alexnet, "--hidden-dtype", "bfloat16"),
        "alexnet-mse": (*alexnet, "--loss", "mse"),
        "kernels": ("tile:xla", TPUGRAPHS / "kernels"),
    }.items():
        show(name, **train(folder, name, *arguments))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
