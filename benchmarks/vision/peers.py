"""A run beside its own dense model under ONNX Runtime's static quantisation.

python -m benchmarks.vision.peers DATA RUN [RUN ...]: the peer starts from the first run.
"""

import sys
import tempfile
from pathlib import Path

from onnxruntime import quantization

from benchmarks.common import show
from skipnet.vision.api import Classifier, CompressedRun, in_jax, to_onnx
from skipnet.vision.data.images import batches
from skipnet.vision.data.reading import read_dataset
from skipnet.vision.inference.evaluation import accuracy, images_per_second
from skipnet.vision.inference.sessions import open_session

PERCENTILE = {"calibrate_method": quantization.CalibrationMethod.Percentile}
CALIBRATIONS = {
    "min-max": (128, {}),
    "99.999%": (32, PERCENTILE),
    "99.99%": (32, PERCENTILE | {"extra_options": {"CalibPercentile": 99.99}}),
    "99.9%": (32, PERCENTILE | {"extra_options": {"CalibPercentile": 99.9}}),
    "99.999%, only convolutions": (32, PERCENTILE | {"op_types_to_quantize": ["Conv"]}),
}
"""The images and the options of each. A percentile keeps every activation in memory."""
ROUNDS = 8


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, dense, images):
        self.batches = map(dense.prepared, batches(images.sources, dense.card.preprocessing, 8))

    def get_next(self):
        return None if (batch := next(self.batches, None)) is None else {"image": batch}


def quantised(dense_file, images, options):
    dense, file = Classifier.open(dense_file), dense_file.with_stem("peer")
    quantization.quantize_static(
        dense_file,
        file,
        Calibration(dense, images),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        **options,
    )
    session = open_session(str(file))
    return Classifier(dense.card, lambda x: session.run(None, {"image": x})[0]), file.stat().st_size


def main(data, *paths):
    (train, validation), runs = read_dataset(data), [CompressedRun.open(path) for path in paths]
    with tempfile.TemporaryDirectory() as folder:
        size = (file := Path(folder, "dense.onnx")).write_bytes(to_onnx(runs[0].dense()))
        entries = {"dense": (Classifier.open(file), size)}
        for method, (count, options) in CALIBRATIONS.items():
            entries[f"onnxruntime {method}"] = quantised(file, train.sample(count, 0), options)
    for run in runs:
        entries[run.directory.path.name] = Classifier.open(run.onnx), run.onnx.stat().st_size
    entries["first run in JAX"] = in_jax(runs[0].model()), 0

    classifiers = [classifier for classifier, _ in entries.values()]
    speeds = {rows: images_per_second(classifiers, rows, ROUNDS) for rows in (1, 8)}
    logits = [classifier.logits(validation.sources) for classifier in classifiers]
    answers = [x.argmax(1) for x in logits]
    labels = validation.labelled_for(classifiers[0].card).labels
    for index, (name, (_, size)) in enumerate(entries.items()):
        show(
            "vision peers",
            contestant=name,
            **accuracy(logits[index], labels),
            agrees_with_dense=100 * (answers[index] == answers[0]).mean(),
            agrees_with_first_run=100 * (answers[index] == answers[1 + len(CALIBRATIONS)]).mean(),
            megabytes=size / 1e6,
            images_per_second={rows: speed[index] for rows, speed in speeds.items()},
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
