"""A model's accuracy, size and speed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from runkit.cli.console import say
from runkit.errors import UserError
from runkit.stopwatch import Stopwatch
from runkit.storage.paths import local_path
from runkit.storage.rundir import MANIFEST
from skipnet.vision.data.images import Images
from skipnet.vision.data.reading import read_images
from skipnet.vision.inference.classifier import BATCH_SIZE, Classifier
from skipnet.vision.inference.matching import in_words, match_outputs, renamed
from skipnet.vision.inference.results import Accuracy, Figures
from skipnet.vision.inference.runs import CompressedRun, load_model
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.network import ConvNet
from skipnet.vision.quantisation.export import to_onnx
from skipnet.vision.quantisation.integer import integer_convs, integer_logits

MAX_BATCH_SIZE = 1024
TIMED_SECONDS = 0.25
MATCHED_IMAGES = 512


def evaluate(
    model: Model | str | Path,
    data: Images | str | Path,
    *,
    engine: Literal["onnx", "jax"] = "onnx",
    batch_size: int = BATCH_SIZE,
) -> Figures:
    """Measures a model's accuracy, size and speed.

    Args:
        model: A model, or anything that `load_model` takes.
        data: Class folders, a folder that holds val/, or a tensorflow-datasets name.
        engine: ONNX Runtime on the CPU, or JAX on its devices.
        batch_size: How many images run at once.

    Raises:
        UserError: If an image cannot be read, or the model does not know a class.
    """
    if not 1 <= batch_size <= MAX_BATCH_SIZE or engine not in ("onnx", "jax"):
        raise UserError(f"give a batch size from 1 to {MAX_BATCH_SIZE}, and the engine onnx or jax")
    images = data if isinstance(data, Images) else read_images(data)
    file = None
    if not isinstance(model, Model):
        path = local_path(model)
        file = CompressedRun.open(path).exported() if (path / MANIFEST).is_file() else None
        model = load_model(path)
    if model.card.unnamed and not images.known_to(model.card):
        sample = images.sample(max(MATCHED_IMAGES, 4 * len(images.classes)), 0)
        logits = Classifier.of_onnx(file or to_onnx(model)).logits(sample.sources)
        if match := match_outputs(logits, sample, model.card):
            say(f"the model's outputs have no names; taking it that {in_words(match.outputs)}")
            model = replace(model, card=renamed(model.card, match.outputs))
    return measure(model, images, engine, batch_size, file)[0]


def measure(
    model: Model,
    images: Images | None,
    engine: str = "onnx",
    batch_size: int = BATCH_SIZE,
    file: bytes | None = None,
) -> tuple[Figures, np.ndarray | None]:
    """The figures, and the logits behind them. With no labels there is no accuracy."""
    images, file = images and images.labelled_for(model.card), file or to_onnx(model)
    classifier = Classifier.of_onnx(file) if engine == "onnx" else in_jax(model)
    logits, scores = None, Accuracy()
    if images:
        logits = classifier.logits(images.sources, batch_size)
        scores = accuracy(logits, images.labels) if images.classes else scores
    return {
        **scores,
        "macs": model.macs,
        "parameters": model.network.parameters(),
        "megabytes": len(file) / 1e6,
        "images_per_second": images_per_second([classifier], batch_size)[0],
    }, logits


def accuracy(logits: np.ndarray, labels: np.ndarray) -> Accuracy:
    """Ties go to the first class, as `argmax` gives them."""
    ranks = (np.argsort(-logits, kind="stable") == labels[:, None]).argmax(1)
    top1, top5 = (float(100 * (ranks < top).mean()) for top in (1, 5))
    return {"top1": top1, "top5": top5, "images": len(labels)}


def images_per_second(
    classifiers: Sequence[Classifier], batch_size: int, rounds: int = 2
) -> list[float]:
    """From prepared pixels to logits. They take turns, and each keeps its fastest batch."""
    fastest = [math.inf] * len(classifiers)
    for index, classifier in list(enumerate(classifiers)) * rounds:
        shape = batch_size, *[classifier.card.preprocessing.size] * 2, 3
        images = classifier.prepared(np.random.default_rng(0).integers(256, size=shape, dtype="u1"))
        with Stopwatch() as watch:
            while (began := watch.read()) < TIMED_SECONDS:
                classifier.run(images)
                fastest[index] = min(fastest[index], watch.read() - began)
    return [batch_size / seconds for seconds in fastest]


def onnx_logits(model: Model, images: Images) -> np.ndarray:
    """From the file that would be handed over."""
    return Classifier.of_onnx(to_onnx(model)).logits(images.sources)


def in_jax(model: Model) -> Classifier:
    """Returns a classifier on JAX's devices: in integers if `model` is quantised, else float32."""
    forward: Callable
    if model.quantisation is None:
        forward = partial(jax.jit(ConvNet.__call__), jax.device_put(model.network))
    else:
        arrays = integer_convs(model.network, model.quantisation), model.quantisation.activations
        forward = partial(integer_logits, model.network.graph, *jax.device_put(arrays))
    return Classifier(model.card, lambda images: np.asarray(forward(images.transpose(0, 2, 3, 1))))
