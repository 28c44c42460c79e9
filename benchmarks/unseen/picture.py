"""Draws the README's picture from the figures in docs/tpu_perf/benchmarks.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs/tpu_perf"
OURS, OTHERS = "#1a73e8", "#9aa0a6"
BARS = {
    "From the program's graph alone": [
        ("the Kaggle winner's architecture, briefly trained", "the winner", 0),
        ("the best one-line rule", "rule: count the outputs", 0),
        ("tpu_perf", "ours", 1),
    ],
    "Also knowing how often each option occurs in the file": [
        ("gradient-boosted trees", "gradient-boosted trees", 0),
        ("the best one-line rule", "rule: count the options", 0),
        ("tpu_perf", "ours", 0),
        ("tpu_perf, after timing 64 configurations", "64 measurements", 0),
    ],
}
"""Each bar's label, the start of its row's name, and its place among rows that start so."""


def mean_tau(start, place):
    page = (DOCS / "benchmarks.md").read_text().replace("**", "")
    return float(re.findall(rf"^\| {start}[^|]*(?:\|[^|]+){{5}}\| ([\d.]+)", page, re.M)[place])


if __name__ == "__main__":
    figure = Figure(figsize=(8.5, 3.8), layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=list(map(len, BARS.values())))
    for axes, (title, bars) in zip(panels, BARS.items(), strict=True):
        labels, taus = zip(*((label, mean_tau(*row)) for label, *row in bars), strict=True)
        colours = [OURS if label.startswith("tpu_perf") else OTHERS for label in labels]
        axes.bar_label(axes.barh(labels, taus, color=colours), fmt="%.2f", padding=3)
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set(xlim=(0, 1), xlabel="mean Kendall's tau on five unseen TPU programs")
    figure.savefig(DOCS / "unseen.png", dpi=110)
