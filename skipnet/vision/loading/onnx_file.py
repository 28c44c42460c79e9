"""A float ONNX classifier, simplified by ONNX Runtime and checked against it."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from scipy.special import log_softmax, softmax

from runkit.cli.console import say
from runkit.errors import UserError
from skipnet.hub import read_json
from skipnet.vision.card import Card, Preprocessing
from skipnet.vision.loading.cards import (
    PREPROCESSOR,
    PRESETS,
    card_of,
    preprocessing_in,
    stated_preprocessing,
)
from skipnet.vision.loading.onnx_graph import OnnxReader
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import HEAD, IMAGE
from skipnet.vision.quantisation.export import to_onnx

TOLERANCE = 1e-3
"""Of the range of the outputs."""
MAX_BYTES = 2 * 10**9


def load_onnx(path: Path, preprocessing: str | None) -> Model:
    """`preprocessing` names a preset or a TOML file, and overrides what the model states.

    Raises:
        UserError: If the file is damaged, or holds anything that would run otherwise in JAX.
    """
    file = _loaded(path)
    image = _image_input(file, path)
    dimensions = image.type.tensor_type.shape.dim
    channels_last = dimensions[3].dim_value == 3
    sides = dimensions[1:3] if channels_last else dimensions[2:]
    size = sides[0].dim_value or None
    card = Card.in_metadata({entry.key: entry.value for entry in file.metadata_props}, path)
    chosen = _preprocessing(path, preprocessing, card, size)
    if {side.dim_value for side in sides} - {0, chosen.size}:
        shape = " by ".join(str(side.dim_value) for side in sides)
        raise UserError(
            f"{path}: takes images of {shape}, not squares of {chosen.size}; change --preprocessing"
        )

    # With every size known, ONNX Runtime folds away the operators that compute shapes.
    dimensions[0].dim_value = dimensions[0].dim_value or 1
    dimensions[3 if channels_last else 1].dim_value = 3
    sides[0].dim_value = sides[1].dim_value = chosen.size
    images = np.random.default_rng(0).normal(size=[x.dim_value for x in dimensions]).astype("f")
    simplified, expected = _simplified(file, {image.name: images}, path)
    reader = OnnxReader(simplified.graph, image.name, channels_last, path)
    network = reader.network()
    outputs = len(network.arrays[HEAD][1])
    card = card or card_of(chosen, read_json(path.with_name("config.json")), outputs)
    model = Model(network, replace(card, preprocessing=chosen))

    images = images.transpose(0, 3, 1, 2) if channels_last else images
    [found] = onnxruntime.InferenceSession(to_onnx(model)).run(None, {IMAGE: images})
    if last := reader.final_softmax:
        say(f"{path}: its {last} is left out, so the result gives logits")
        found = (softmax if last == "Softmax" else log_softmax)(found, axis=1)
    if not np.abs(found - expected.reshape(found.shape)).max() <= TOLERANCE * np.ptp(expected):
        raise UserError(
            f"{path}: gives other outputs once it is read, so its wiring is not supported"
        )
    return model


def _loaded(path: Path) -> onnx.ModelProto:
    try:
        file = onnx.load(path, "protobuf", load_external_data=False)
        beside = (onnx.external_data_helper.ExternalDataInfo(x) for x in file.graph.initializer)
        if (size := sum(int(part.length or 0) for part in beside)) <= MAX_BYTES:
            onnx.load_external_data_for_model(file, str(path.parent))
            return file
    except Exception as error:  # Those of protobuf and of ONNX share no base class.
        raise UserError(
            f"{path}: cannot be read ({error}); export it again, and keep any .data file beside it"
        ) from None
    raise UserError(f"{path}: has {size / 1e9:.1f} GB of weights; the limit is 2 GB")


def _image_input(file: onnx.ModelProto, path: Path) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in file.graph.initializer}
    inputs = [value for value in file.graph.input if value.name not in weights]
    if len(inputs) != 1 or len(file.graph.output) != 1:
        raise UserError(
            f"{path}: has {len(inputs)} inputs and {len(file.graph.output)} outputs; give a "
            "classifier with one of each"
        )
    tensor = inputs[0].type.tensor_type
    shape = [size.dim_value for size in tensor.shape.dim]
    if tensor.elem_type != onnx.TensorProto.FLOAT or len(shape) != 4 or not _is_rgb(shape):
        described = onnx.helper.printable_type(inputs[0].type)
        raise UserError(f"{path}: takes {described}; export it for batches of float32 RGB images")
    return inputs[0]


def _is_rgb(shape: list[int]) -> bool:
    """A size of 0 is left open."""
    return shape[3] == 3 or shape[1] in (0, 3)


def _preprocessing(
    path: Path, stated: str | None, card: Card | None, size: int | None
) -> Preprocessing:
    if stated:
        return stated_preprocessing(stated, size)
    if card:
        return card.preprocessing
    # transformers' other processors give the same keys other meanings.
    processor = str(read_json(path.with_name(PREPROCESSOR)))
    if (processor == "{}" or "ConvNext" in processor) and (found := preprocessing_in(path.parent)):
        return found
    raise UserError(
        f"{path}: does not say how its images are prepared; give --preprocessing "
        f"{' or '.join(PRESETS)}, or a TOML file (torchvision and timm mostly use imagenet)"
    )


def _simplified(
    file: onnx.ModelProto, inputs: dict[str, np.ndarray], path: Path
) -> tuple[onnx.ModelProto, np.ndarray]:
    """With constants and batch norms folded, and its output on `inputs`."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    del file.graph.value_info[:]
    try:
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = f"{folder}/simplified.onnx"
            session = onnxruntime.InferenceSession(file.SerializeToString(), options)
            simplified = onnx.load(options.optimized_model_filepath)
        return onnx.shape_inference.infer_shapes(simplified), session.run(None, inputs)[0]
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise UserError(
            f"{path}: does not run in ONNX Runtime ({error}); export it again"
        ) from None
