"""The paper's table and an accuracy-against-latency plot, for any number of runs."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from matplotlib.figure import Figure

from runkit.errors import UserError
from skipnet.intervals import paired_interval
from skipnet.pages import page_path, write_page
from skipnet.vision.data.images import Images
from skipnet.vision.data.reading import read_images
from skipnet.vision.inference.classifier import BATCH_SIZE, ONNX_FILE, Classifier
from skipnet.vision.inference.evaluation import accuracy, images_per_second
from skipnet.vision.inference.results import Report, ReportRow, Summary
from skipnet.vision.inference.runs import CompressedRun
from skipnet.vision.quantisation.export import to_onnx
from skipnet.vision.report.memory import memory_megabytes

TIMING_ROUNDS = 6


def write_report(
    runs: Sequence[str | Path], data: str | Path, out: str | Path | None = None
) -> Report:
    """Measures runs beside the first one's dense model, writes a page, and returns its figures.

    Args:
        runs: Finished runs of `compress`.
        data: The images to score, as for `evaluate`.
        out: The page, by default report.html in the first run. Its JSON goes beside it.

    Raises:
        UserError: If a run is unfinished, or `out` would replace anything but a report.
    """
    if isinstance(runs, str | Path) or not runs:
        raise UserError("give a list of one or more runs")
    opened = [CompressedRun.open(path) for path in runs]
    page, images = page_path(out or opened[0].directory.path / "report.html"), read_images(data)
    names = [run.directory.path.resolve().name for run in opened]
    names = names if len({"dense", *names}) > len(names) else [f"run {path}" for path in runs]
    summaries, dense = [cast(Summary, run.summary()) for run in opened], opened[0].dense()
    with tempfile.TemporaryDirectory() as folder:
        (dense_file := Path(folder, ONNX_FILE)).write_bytes(to_onnx(dense))
        files = [dense_file, *(run.onnx for run in opened)]
        macs = [dense.macs, *(summary["macs"] for summary in summaries)]
        rows = list(_rows(["dense", *names], macs, files, images))
    report = Report(
        images=len(images), batch_size=BATCH_SIZE, rows=rows, curves={}, replaced_heads={}
    )
    for name, summary in zip(names, summaries, strict=True):
        if summary["curve"] and all("top1" in point for point in summary["curve"]):
            report["curves"][name] = [summary["dense"], *summary["curve"]]
        if "top1" in summary.get("given", {}) and not summary["head"]["kept"]:
            top1 = {"given": summary["given"]["top1"], "dense": summary["dense"]["top1"]}
            report["replaced_heads"][name] = top1
    return cast(Report, write_page(page, "vision/report/page.html", dict(report), _draw(report)))


def _rows(
    names: list[str], macs: list[int], files: list[Path], images: Images
) -> Iterator[ReportRow]:
    classifiers, correct = [Classifier.open(file) for file in files], []
    alone, batched = (images_per_second(classifiers, n, TIMING_ROUNDS) for n in (1, BATCH_SIZE))
    for index, (file, classifier) in enumerate(zip(files, classifiers, strict=True)):
        labels = images.labelled_for(classifier.card).labels
        logits = classifier.logits(images.sources)
        correct.append(100.0 * (logits.argmax(1) == labels))
        yield {
            "name": names[index],
            "macs": macs[index],
            **accuracy(logits, labels),
            "top1_change_interval": paired_interval(np.mean, correct[-1], correct[0]),
            "megabytes": file.stat().st_size / 1e6,
            "milliseconds": 1000 / alone[index],
            "images_per_second": batched[index],
            "memory_megabytes": memory_megabytes(file),
        }


def _draw(report: Report) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    by_latency, by_macs = figure.subplots(1, 2)
    for row, marker in zip(report["rows"], itertools.cycle("*osD^vP")):
        by_latency.plot(row["milliseconds"], row["top1"], marker, label=row["name"], markersize=8)
    by_latency.set(xlabel="milliseconds for one image", ylabel="top-1", xlim=(0, None))
    by_latency.legend(loc="upper left", bbox_to_anchor=(1, 1))
    for name, curve in report["curves"].items():
        points = [(100 - 100 * point["macs"] / curve[0]["macs"], point["top1"]) for point in curve]
        by_macs.plot(*np.transpose(points), ".-", label=name)
    by_macs.set(xlabel="% of MACs removed", ylabel="top-1 on the run's val/")
    by_macs.set_title("After each round, before the last retraining", loc="left")
    if report["curves"]:
        by_macs.legend()
    else:
        by_macs.remove()
    return figure
