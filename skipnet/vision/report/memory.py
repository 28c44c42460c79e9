"""What an ONNX file adds to the memory of a fresh process that classifies one image."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil

from skipnet.vision.inference.classifier import Classifier


def memory_megabytes(file: Path) -> float:
    command = [sys.executable, "-m", __name__, str(file.resolve())]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[3]))


if __name__ == "__main__":
    before = psutil.Process().memory_info().rss
    classifier = Classifier.open(sys.argv[1])
    classifier.predict([np.zeros((64, 64, 3), np.uint8)])
    print((psutil.Process().memory_info().rss - before) / 1e6)
