"""The paper's table and an accuracy-against-latency plot, for any number of runs."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from runkit.errors import UserError
from runkit.storage.rundir import Record
from skipnet.intervals import paired_interval
from skipnet.pages import page_path, write_page
from skipnet.vision.data.images import Images
from skipnet.vision.data.reading import read_images
from skipnet.vision.inference.classifier import BATCH_SIZE, ONNX_FILE, Classifier
from skipnet.vision.inference.evaluation import accuracy, images_per_second
from skipnet.vision.inference.export import to_onnx
from skipnet.vision.inference.runs import CompressedRun
from skipnet.vision.report.memory import memory_megabytes

TIMING_ROUNDS = 6


def write_report(
    runs: Sequence[str | Path], data: str | Path, out: str | Path | None = None
) -> Record:
    if isinstance(runs, str | Path) or not runs:
        raise UserError("give a list of one or more runs")
    opened = [CompressedRun.open(path) for path in runs]
    page, images = page_path(out or opened[0].directory.path / "report.html"), read_images(data)
    names = [run.directory.path.resolve().name for run in opened]
    names = names if len({"dense", *names}) > len(names) else [f"run {path}" for path in runs]
    summaries, dense = [run.summary() or {} for run in opened], opened[0].dense()
    with tempfile.TemporaryDirectory() as folder:
        (dense_file := Path(folder, ONNX_FILE)).write_bytes(to_onnx(dense))
        rows = _measured([dense_file, *(run.onnx for run in opened)], images)
    macs = [dense.macs, *(summary["macs"] for summary in summaries)]
    report = {
        "images": len(images),
        "batch_size": BATCH_SIZE,
        "rows": [
            {"name": n, "macs": m} | row
            for n, m, row in zip(["dense", *names], macs, rows, strict=True)
        ],
        "curves": {
            name: [summary["dense"], *summary["curve"]]
            for name, summary in zip(names, summaries, strict=True)
            if summary["curve"] and all("top1" in point for point in summary["curve"])
        },
        "replaced_heads": {
            name: {key: summary[key]["top1"] for key in ("given", "dense")}
            for name, summary in zip(names, summaries, strict=True)
            if "top1" in summary.get("given", {}) and not summary["head"]["kept"]
        },
    }
    return write_page(page, "vision/report/page.html", report, _draw(report))


def _measured(files: list[Path], images: Images) -> list[Record]:
    classifiers, rows, correct = [Classifier.open(file) for file in files], [], []
    alone, batched = (
        images_per_second(classifiers, size, TIMING_ROUNDS) for size in (1, BATCH_SIZE)
    )
    for index, (file, classifier) in enumerate(zip(files, classifiers, strict=True)):
        labels, logits = (
            images.labelled_for(classifier.card).labels,
            classifier.logits(images.sources),
        )
        correct.append(100.0 * (logits.argmax(1) == labels))
        rows.append(
            accuracy(logits, labels)
            | {
                "top1_change_interval": paired_interval(np.mean, correct[-1], correct[0]),
                "megabytes": file.stat().st_size / 1e6,
                "milliseconds": 1000 / alone[index],
                "images_per_second": batched[index],
                "memory_megabytes": memory_megabytes(file),
            }
        )
    return rows


def _draw(report: Record) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    by_latency, by_macs = figure.subplots(1, 2)
    for row, marker in zip(
        report["rows"], np.resize(list("*osD^vP"), len(report["rows"])), strict=True
    ):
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
