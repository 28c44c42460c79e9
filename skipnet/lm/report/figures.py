"""A report's figures."""

from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skipnet.lm.report.results import Report

_STYLES = {
    "learned": "o-",
    "dense": "k*",
    "skipdecode": "s--",
    "pruned": "P",
    "static": "^",
    "static_pretrained": "v",
}
_CURVES = {"reinforce": "with the sampling strategy", "reinforce_plain": "without"}


def draw_figures(report: Report) -> Figure:
    """Score against skipping and speed, the skip rate by layer, and the REINFORCE curves."""
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    (by_ratio, by_speed), (by_layer, curve) = figure.subplots(2, 2)
    _plot(by_ratio, report, "skip_ratio", "share of layers skipped")
    _plot(by_speed, report, "speed_up", "measured speed-up over dense")

    rates = report["skip_rate_by_layer"]
    by_layer.bar(range(len(rates)), rates)
    by_layer.set(xlabel="layer", ylabel="share of passes that skip it", ylim=(0, 1))
    by_layer.set_title(report["subject"].capitalize(), loc="left")

    if not any(report["reinforce"].values()):
        curve.remove()
        return figure
    for name, points in report["reinforce"].items():
        if points:
            curve.plot(*np.transpose(points), ".-", label=_CURVES[name])
    curve.set(xlabel="step", ylabel="minus the reward, on training data")
    curve.set_title("REINFORCE", loc="left")
    curve.legend()
    return figure


def _plot(axes: Axes, report: Report, key: Literal["skip_ratio", "speed_up"], label: str) -> None:
    rows = [row for row in report["rows"] if row["batch_size"] == report["batch_size"]]
    for method, style in _STYLES.items():
        points = sorted((r[key], r["score"]) for r in rows if r["name"].split()[0] == method)
        if points:
            axes.plot(*np.transpose(points), style, label=method.replace("_", ", "), markersize=7)
    axes.set(xlabel=label, ylabel=report["metric"])
    axes.set_title(f"Batch {report['batch_size']}", loc="left")
    axes.legend()
