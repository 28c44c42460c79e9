"""Quality on unseen simulated graphs, and the time to reach the winner's best from a cold start."""

import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import winner
from benchmarks.common import run, show, start
from benchmarks.winner_training import mean_tau, train_winner
from tpu_perf.api import write_demo_collection
from tpu_perf.data.source import find_files

COLLECTION = "layout:xla:random"
MIN_GAIN = 0.005


def train_ours(data, folder, steps):
    """A new process with empty caches. Each validation is stamped when it appears on disk."""
    log, curve, began = folder / "run/metrics.jsonl", [], time.perf_counter()
    flags = "--collection", COLLECTION, "--data", data, "--steps", steps, "--out", log.parent
    process = start("tpu_perf.train", *flags, cache=folder / "cache")
    while process.poll() is None:
        time.sleep(0.1)
        lines = log.read_text().splitlines() if log.exists() else []
        for line in lines[len(curve) :]:
            curve.append(
                (time.perf_counter() - began, json.loads(line)["validation"]["kendall_tau"])
            )
    flags = "--run", log.parent, "--data", data, "--split", "test"
    return curve, run("tpu_perf.evaluate", *flags, cache=folder / "cache").result["kendall_tau"]


def peak(curve):
    return max(curve, key=lambda point: point[1])


def main(folder, seed):
    data = write_demo_collection(folder / "data", seed=seed, collections=[COLLECTION])
    train, valid, test = find_files(data, COLLECTION, ["train", "valid", "test"])
    model, curve = train_winner(train, valid, rate=1e-3, steps_per_check=250)
    winner_seconds, target = peak(curve)
    test_tau = mean_tau(model, [winner.load(path) for path in test], bfloat16=True)
    show(
        "winner, simulated",
        valid_tau=target,
        test_tau=test_tau,
        seconds_to_best=winner_seconds,
        seconds_to_stop=curve[-1][0],
        curve=[[round(s), round(t, 3)] for s, t in curve],
    )

    # Ours has a schedule, not a patience, so it trains twice as long until that stops helping.
    steps, best = 1000, -1
    while True:
        curve, test_tau = train_ours(data, folder / str(steps), steps)
        reached = next((seconds for seconds, tau in curve if tau >= target), None)
        show(
            "ours, simulated",
            steps=steps,
            valid_tau=peak(curve)[1],
            test_tau=test_tau,
            seconds_to_winners_best=reached,
            ratio=reached and winner_seconds / reached,
            seconds_to_stop=curve[-1][0],
        )
        if peak(curve)[1] < best + MIN_GAIN:
            break
        steps, best = 2 * steps, peak(curve)[1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), seed=int(sys.argv[1]) if sys.argv[1:] else 1)
