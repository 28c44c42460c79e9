"""A checkpoint of transformers or of timm, with its preprocessing and class names."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from runkit.cli.console import say
from runkit.errors import UserError
from skipnet.hub import model_folder, read_json
from skipnet.vision.card import Preprocessing
from skipnet.vision.loading.cards import PREPROCESSOR, card_of, preprocessing_in
from skipnet.vision.loading.mobile import family_of, load_mobile
from skipnet.vision.loading.resnet import TIMM_RESNETS, load_resnet
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import HEAD, STEM
from skipnet.vision.model.network import ConvNet

EXPORT = (
    "write it as ONNX with model.eval() and torch.onnx.export(model, torch.zeros(1, 3, 224, 224), "
    '"model.onnx"), and give that file'
)


def load_pretrained(name: str | Path) -> Model:
    """From a folder or a Hugging Face name, with batch norm folded into the convolutions."""
    folder = model_folder(name, needs=[PREPROCESSOR], check=partial(_loader, name))
    network = _loader(name, folder)()
    if network.arrays[STEM][0].shape[2] != 3:
        raise UserError(f"{folder}: does not take RGB; give a model with three input channels")
    if (preprocessing := preprocessing_in(folder)) is None:
        say(f"{folder}: has no {PREPROCESSOR}; using ImageNet's usual preprocessing")
    config, outputs = read_json(folder / "config.json"), len(network.arrays[HEAD][1])
    return Model(network, card_of(preprocessing or Preprocessing(), config, outputs))


def _loader(name: str | Path, folder: Path) -> Callable[[], ConvNet]:
    config = read_json(folder / "config.json")
    architecture = str(config.get("architecture"))
    kind = config.get("model_type"), config.get("hidden_act", "relu")
    if kind == ("resnet", "relu") or re.fullmatch(TIMM_RESNETS, architecture):
        return partial(load_resnet, folder, config)
    if family := family_of(architecture):
        return partial(load_mobile, folder, family)
    raise UserError(f"{name}: is a {kind[0] or architecture}, which loads only from ONNX; {EXPORT}")
