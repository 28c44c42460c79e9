"""A run with new classes beside the whole model, fine-tuned for as many epochs as the run trained.

python -m benchmarks.vision.equal_training DATA RUN: the whole model's run goes in RUN.whole.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import show
from benchmarks.vision.peers import ROUNDS, quantised
from benchmarks.vision.smaller_input import CALIBRATION_IMAGES, WEIGHT_BITS
from runkit.settings import parse
from skipnet.intervals import paired_interval
from skipnet.vision.api import Classifier, CompressedRun, CompressSettings, compress
from skipnet.vision.data.reading import read_dataset
from skipnet.vision.inference.evaluation import images_per_second


def main(data, path):
    (train, val), run = read_dataset(data), CompressedRun.open(path)
    ours = parse(CompressSettings, run.directory.description["settings"])
    epochs = ours.finetune_epochs + ours.recover_epochs
    settings = replace(ours, image_size=None, crop=None, prune=0, bits=32, finetune_epochs=epochs)
    whole = Path(compress(settings, data, f"{Path(path)}.whole")["onnx"])

    entries = {"the run": (Classifier.open(run.onnx), run.onnx.stat().st_size)}
    with tempfile.TemporaryDirectory() as folder:
        size = (file := Path(folder, "dense.onnx")).write_bytes(whole.read_bytes())
        entries["whole"] = Classifier.open(file), size
        for bits, options in WEIGHT_BITS.items():
            images = train.sample(CALIBRATION_IMAGES, 0)
            entries[f"whole, onnxruntime, {bits} bits"] = quantised(file, images, options)
    classifiers = [classifier for classifier, _ in entries.values()]
    speeds = {rows: images_per_second(classifiers, rows, 2 * ROUNDS) for rows in (1, 8)}
    scores = [100.0 * (x.logits(val.sources).argmax(1) == val.labels) for x in classifiers]
    for index, (name, (_, size)) in enumerate(entries.items()):
        show(
            "equal training",
            contestant=name,
            top1=scores[index].mean(),
            lead_of_the_run=paired_interval(np.mean, scores[0], scores[index]),
            megabytes=size / 1e6,
            images_per_second={rows: speed[index] for rows, speed in speeds.items()},
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
