"""A report's page, with its curves and a confusion plot for each prompt."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from skipnet.essays.report.verdict import LEAST_QWK
from skipnet.essays.results import (
    NEUTRAL_WORDS,
    ColumnReport,
    CurvePoint,
    PromptReport,
    Report,
    ReviewPoint,
)
from skipnet.pages import write_page

ACROSS, MOST_PLOTS, MOST_LABELLED_LEVELS = 4, 24, 8


def write_report(report: Report, page: Path) -> Report:
    """Writes the page and its JSON, and returns the report with `page` added."""
    columns: dict[str, ColumnReport] = {report["column"]: report, **report["traits"]}
    plots = [
        (f"{name[:14]}, {prompt[:14]}" if report["traits"] else f"prompt {prompt[:20]}", figures)
        for name, column in columns.items()
        for prompt, figures in column["prompts"].items()
    ][:MOST_PLOTS]
    curves = [(draw, x) for key, draw in _CURVES.items() if (x := report.get(key))]
    count = len(plots) + len(curves)
    down, across = -(-count // ACROSS), min(ACROSS, count)
    figure = Figure(figsize=(2.8 * across, 3.1 * down), layout="constrained")
    for number, (draw, points) in enumerate(curves, 1):
        draw(figure.add_subplot(down, across, number), points)
    for number, (title, figures) in enumerate(plots, 1 + len(curves)):
        _draw_confusion(figure.add_subplot(down, across, number, title=title), figures)
    return write_page(page, "essays/report/page.html", report, figure, words=NEUTRAL_WORDS)


def _draw_review(axes: Axes, points: list[ReviewPoint]) -> None:
    shares = [point["share"] for point in points]
    axes.plot(shares, [point["qwk"] for point in points], "o-", label="least certain")
    axes.plot(shares, [point["random_qwk"] for point in points], "--", label="at random")
    axes.set(title="with a person's help", xlabel="share reviewed", ylabel="QWK")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.legend()


def _draw_learning(axes: Axes, points: list[CurvePoint]) -> None:
    axes.plot([point["essays"] for point in points], [point["qwk"] for point in points], "o-")
    axes.axhline(LEAST_QWK, color="grey", linestyle=":")
    axes.set(title="learning curve", xlabel="essays trained on", ylabel="QWK", xlim=(0, None))


_CURVES: dict[str, Callable] = {"learning_curve": _draw_learning, "review": _draw_review}


def _draw_confusion(axes: Axes, figures: PromptReport) -> None:
    human, model, counts = np.transpose(figures["confusion"])
    scale = figures["scale"]
    low, high = min(scale["low"], human.min()), max(scale["high"], human.max())
    levels = min(round((high - low) / scale["step"]) + 1, 101)
    ends = low - scale["step"] / 2, high + scale["step"] / 2
    axes.hist2d(human, model, bins=levels, range=[ends, ends], weights=counts, cmap="Blues", vmin=0)
    axes.set(xlabel="human score", ylabel="model's score", aspect="equal")
    for axis in (axes.xaxis, axes.yaxis):
        if grades := figures["grades"]:
            ranks = range(round(low), round(high) + 1)
            axis.set_ticks(ranks, grades[ranks.start : ranks.stop], fontsize=8)
            axes.tick_params("x", labelrotation=45 * (max(map(len, grades)) > 3))
        else:
            axis.set_major_locator(MaxNLocator(7, integer=True))
    if levels <= MOST_LABELLED_LEVELS:
        for x, y, count in zip(human, model, counts, strict=True):
            colour = "white" if count > counts.max() / 2 else "black"
            axes.text(x, y, f"{count:.0f}", ha="center", va="center", color=colour, fontsize=9)
    else:
        axes.axline((low, low), slope=1, color="grey", linewidth=0.5)
