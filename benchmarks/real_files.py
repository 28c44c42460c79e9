"""Fit on the real files: AlexNet, the tile kernels, and transfer from one U-Net to another."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

from benchmarks import winner
from benchmarks.common import TPUGRAPHS, run, show
from benchmarks.winner_training import mean_tau, train_winner
from tpu_perf.api import read_npz
from tpu_perf.distinct import distinct, mean_by_id
from tpu_perf.model.layout_features import op_seconds, option_features
from tpu_perf.model.links import NO_TENSOR, port_tensors

UNETS = TPUGRAPHS / "official/npz/layout/xla/default"
SOURCE, TARGET = UNETS / "train/unet3d.npz", UNETS / "valid/unet_3d.4x4.bf16.npz"
FIGURES = "kendall_tau", "distinct_tau", "top5_error", "runtime_error", "steps", "best_step"


def train(folder, name, collection, data, *flags):
    flags = "--collection", collection, "--data", data, "--out", folder / name, *flags
    finished = run("tpu_perf.train", *flags, cache=folder / "cache")
    return {key: finished.result.get(key) for key in FIGURES} | {"seconds": finished.seconds}


def linear_inputs(path):
    """Our option features, summed over a config's nodes in proportion to their rough costs."""
    graph, configs = read_npz(path)
    options = graph.options
    ports = port_tensors(graph, options.nodes)
    tensors = np.where(ports == NO_TENSOR, ports[:, :1], ports)[options.owners]
    weights = op_seconds(graph, tensors).max(axis=1)
    features = option_features(graph, tensors, options.layouts.reshape(-1, 3, 6))
    summed = (features * weights[:, None] / weights.sum())[options.starts + configs.values].sum(1)
    return summed - summed.mean(axis=0), np.log(configs.seconds)


def split_source(folder):
    """The target is never seen: checkpoints are chosen on a fifth of the source's rows."""
    arrays, files = dict(np.load(SOURCE)), []
    held_out = np.random.default_rng(0).random(len(arrays["config_runtime"])) < 0.2
    for split, rows in (("train", ~held_out), ("valid", held_out)):
        files.append(folder / f"unet/layout/xla/default/{split}/unet3d.npz")
        files[-1].parent.mkdir(parents=True)
        taken = {key: arrays[key][rows] for key in ("node_config_feat", "config_runtime")}
        np.savez(files[-1], **arrays | taken)
    return files


def our_transfer(folder, *flags):
    """3,000 steps take the source's held-out rows to their plateau."""
    flags += "--steps", 3000, "--graphs-per-step", 1
    train(folder, "transfer", "layout:xla:default", folder / "unet", *flags)
    flags = "--run", folder / "transfer", "--data", TPUGRAPHS / "official"
    tau = run("tpu_perf.evaluate", *flags, cache=folder / "cache").result["kendall_tau"]
    shutil.rmtree(folder / "transfer")
    return tau


def winner_transfer(train_file, valid_file, seed):
    model, _ = train_winner([train_file], [valid_file], rate=1e-3, steps_per_check=10, seed=seed)
    return mean_tau(model, [winner.load(TARGET)], bfloat16=True)


def linear_transfer(train_file, valid_file):
    (x, y), valid, target = map(linear_inputs, (train_file, valid_file, TARGET))
    gram = x.T @ x
    ridges = [
        np.linalg.solve(gram + penalty * gram.trace() * np.eye(len(gram)), x.T @ y)
        for penalty in np.geomspace(1e-6, 1, 7)
    ]
    ridge = max(ridges, key=lambda weights: kendalltau(valid[0] @ weights, valid[1]).statistic)
    return kendalltau(target[0] @ ridge, target[1]).statistic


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
    alexnet = "layout:xla:random", TPUGRAPHS / "alexnet", "--max-minutes", 1
    for name, arguments in {
        "alexnet": alexnet,
        "alexnet-bfloat16": (*alexnet, "--hidden-dtype", "bfloat16"),
        "alexnet-mse": (*alexnet, "--loss", "mse"),
        "kernels": ("tile:xla", TPUGRAPHS / "kernels"),
    }.items():
        show(name, **train(folder, name, *arguments))
    files, seeds = split_source(folder), range(3)
    show(
        "transfer",
        ours=[our_transfer(folder, "--seed", seed) for seed in seeds],
        with_frequency=[our_transfer(folder, "--seed", s, "--candidate-frequency") for s in seeds],
        winner=[winner_transfer(*files, seed) for seed in seeds],
        linear=linear_transfer(*files),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
