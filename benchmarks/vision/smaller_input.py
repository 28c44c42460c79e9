"""A run beside the simplest way to its speed: ONNX Runtime's int8 on smaller images.

python -m benchmarks.vision.smaller_input DATA RUN SIDE [SIDE ...]: those take the run's crop.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.common import show
from benchmarks.vision.peers import ROUNDS, quantised
from skipnet.vision.api import Classifier, CompressedRun, to_onnx
from skipnet.vision.data.reading import read_dataset
from skipnet.vision.inference.evaluation import accuracy, images_per_second

WEIGHT_BITS = {8: {}, 7: {"reduce_range": True}}
"""Without VNNI, only the second runs at full speed and does not overflow."""
CALIBRATION_IMAGES = 64


def main(data, path, *sides):
    (train, val), run = read_dataset(data), CompressedRun.open(path)
    dense, ours = run.dense(), run.model().card.preprocessing
    models = [dense, *(dense.at(int(side), ours.size / ours.resize) for side in sides)]
    entries = {"the run": Classifier.open(run.onnx)}
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            (file := Path(folder, "dense.onnx")).write_bytes(to_onnx(model))
            for bits, options in WEIGHT_BITS.items():
                name = f"onnxruntime, {model.card.preprocessing.size} pixels, {bits} bits"
                entries[name] = quantised(file, train.sample(CALIBRATION_IMAGES, 0), options)[0]

    speeds = {rows: images_per_second(list(entries.values()), rows, 2 * ROUNDS) for rows in (1, 8)}
    labels = val.labelled_for(dense.card).labels
    for index, (name, classifier) in enumerate(entries.items()):
        show(
            "smaller input",
            contestant=name,
            **accuracy(classifier.logits(val.sources), labels),
            images_per_second={rows: speed[index] for rows, speed in speeds.items()},
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
