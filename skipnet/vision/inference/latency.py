"""Where an ONNX file's time goes, by ONNX Runtime's profiler."""

import json
import math
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx

from skipnet.vision.inference.classifier import BATCH_SIZE
from skipnet.vision.inference.sessions import open_session
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import IMAGE
from skipnet.vision.quantisation.export import to_onnx

RUNS = 5


def seconds_per_mac(model: Model) -> dict[str, float]:
    """Of each convolution, counting the operators between it and the next."""
    fastest: dict[str, float] = {}
    for event in _profile(_with_named_layers(model), model.card.preprocessing.size):
        fastest[event["name"]] = min(event["dur"], fastest.get(event["name"], math.inf))
    macs = model.layer_macs
    microseconds = np.ones(len(macs))  # The profiler's resolution.
    for kernel, duration in fastest.items():
        if layer := re.search(r"layer(\d+)", kernel):
            microseconds[int(layer[1])] += duration
    seconds = (microseconds / 1e6 / BATCH_SIZE).tolist()
    return {name: own / macs[name] for name, own in zip(macs, seconds, strict=True)}


def _with_named_layers(model: Model) -> bytes:
    """ONNX Runtime names a fused kernel after one of its nodes, or after their outputs."""
    file, layer, names = onnx.load_from_string(to_onnx(model)), -1, dict[str, str]()
    for node in file.graph.node[:-1]:
        layer += node.op_type == "Conv"
        names[node.output[0]] = node.name = f"layer{max(layer, 0)}.{node.output[0]}"
    for node in file.graph.node:
        for ends in (node.input, node.output):
            ends[:] = [names.get(name, name) for name in ends]
    return file.SerializeToString()


def _profile(file: bytes, size: int) -> list[dict]:
    images = np.random.default_rng(0).standard_normal((BATCH_SIZE, 3, size, size), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(file, profile=f"{folder}/profile")
        for _ in range(RUNS):
            session.run(None, {IMAGE: images})
        return json.loads(Path(session.end_profiling()).read_bytes())
