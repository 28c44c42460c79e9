"""ResNet checkpoints of transformers and of timm, with their preprocessing and class names."""

import itertools
import re
from pathlib import Path
from typing import Any, get_args

import numpy as np

from runkit.cli.console import say
from runkit.errors import UserError
from runkit.settings import parse
from skipnet.hub import Tensors, model_folder, read_json
from skipnet.vision.card import Card, Interpolation, Preprocessing, placeholder, wordnet_ids
from skipnet.vision.model.graph import HEAD, resnet_graph
from skipnet.vision.model.resnet import ResNet

NORM_EPSILON = 1e-5
_PREPROCESSOR = "preprocessor_config.json"
_NORM = ("weight", "bias", "running_mean", "running_var")
_TIMM_RESNETS = r"(wide_)?resnet(18|26|34|50|101|152)(_2)?"
_BLOCK = r"resnet\.encoder\.stages\.(\d+)\.layers\.(\d+)"


def load_pretrained(name: str | Path) -> tuple[ResNet, Card]:
    """From a folder or a Hugging Face name, with batch norm folded into the convolutions."""

    def checked_config(folder: Path) -> dict[str, Any]:
        config = read_json(folder / "config.json")
        kind = config.get("model_type"), config.get("hidden_act", "relu")
        if not _is_from_timm(config) and kind != ("resnet", "relu"):
            raise UserError(
                f"{name}: is a {kind[0] or config.get('architecture')}, not a plain ResNet with "
                "ReLU; try microsoft/resnet-50"
            )
        return config

    folder = model_folder(name, needs=[_PREPROCESSOR], check=checked_config)
    config = checked_config(folder)
    network = _network(folder, config)
    try:
        preprocessing = _of_timm(config) if _is_from_timm(config) else _of_transformers(folder)
    except (KeyError, TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise UserError(f"{folder}: bad preprocessing ({error!r}); restore its files") from None
    outputs = len(network.arrays[HEAD][1])
    return network, _card(parse(Preprocessing, preprocessing, folder), config, outputs)


def _is_from_timm(config: dict[str, Any]) -> bool:
    return bool(re.fullmatch(_TIMM_RESNETS, str(config.get("architecture"))))


def _network(folder: Path, config: dict[str, Any]) -> ResNet:
    tensors = Tensors(folder)
    unused = {_timm_name(name): name for name in tensors.files if "num_batches" not in name}

    def take(name: str) -> np.ndarray:
        if name not in unused:
            raise UserError(f"{folder}: its weights lack {name}; give a whole ResNet classifier")
        return tensors.read(unused.pop(name)).astype(np.float32)

    def strides(stage: int, index: int) -> list[int]:
        bottleneck = f"layer{stage}.{index}.conv3.weight" in unused
        halves = index == 0 and (stage > 1 or config.get("downsample_in_first_stage"))
        place = bottleneck and not config.get("downsample_in_bottleneck")
        return [2 if halves and number == place else 1 for number in range(2 + bottleneck)]

    def count(pattern: str, first: int) -> range:
        end = next(n for n in itertools.count(first) if pattern.format(n) not in unused)
        return range(first, end)

    stages = [
        [strides(stage, index) for index in count(f"layer{stage}.{{}}.conv1.weight", 0)]
        for stage in count("layer{}.0.conv1.weight", 1)
    ]
    matches = (re.fullmatch(r"layer(.+)\.downsample\.0\.weight", name) for name in unused)
    graph = resnet_graph(stages, [f"stage{match[1]}.shortcut" for match in matches if match])

    arrays = {HEAD: (take("fc.weight").T[None, None], take("fc.bias"))}
    for node in graph.convolutions()[:-1]:
        conv = node.name.replace("stem", "conv1").replace("stage", "layer")
        conv = conv.replace("shortcut", "downsample.0")
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain, shift, mean, variance = (take(f"{norm}.{part}") for part in _NORM)
        gain /= np.sqrt(variance + NORM_EPSILON)
        weight = np.ascontiguousarray(take(f"{conv}.weight").transpose(2, 3, 1, 0))
        arrays[node.name] = weight * gain, shift - mean * gain
    if unused:
        raise UserError(f"{folder}: has weights that ResNets lack, such as {min(unused.values())}")
    if arrays["stem"][0].shape[2] != 3:
        raise UserError(f"{folder}: does not take RGB; give a model with three input channels")
    return ResNet(graph, arrays)


def _timm_name(name: str) -> str:
    """For a tensor of transformers, the name that timm and torchvision give it."""
    name = re.sub(_BLOCK, lambda match: f"layer{int(match[1]) + 1}.{match[2]}", name)
    name = name.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
    for part, short, place in (("convolution", "conv", 0), ("normalization", "bn", 1)):
        name = name.replace(f"shortcut.{part}", f"downsample.{place}")
        for number in range(3):
            name = name.replace(f"layer.{number}.{part}", f"{short}{number + 1}")
    return name


def _of_timm(config: dict[str, Any]) -> dict[str, Any]:
    given = config["pretrained_cfg"]
    size = given["input_size"][-1]
    return {key: given[key] for key in ("interpolation", "mean", "std")} | {
        "size": size,
        "resize": int(size / given["crop_pct"]),
        "stretch": given.get("crop_mode") == "squash",
    }


def _of_transformers(folder: Path) -> dict[str, Any]:
    """As its ConvNextImageProcessor reads the file."""
    if not (given := read_json(folder / _PREPROCESSOR)):
        say(f"{folder}: has no {_PREPROCESSOR}; using ImageNet's usual preprocessing")
        return {}
    size = given["size"] if isinstance(given["size"], int) else given["size"]["shortest_edge"]
    standardised, stretch = given.get("do_normalize", True), size >= 384
    return {
        "size": size,
        "resize": size if stretch else int(size / (given.get("crop_pct") or 0.875)),
        "stretch": stretch,
        "interpolation": get_args(Interpolation)[given.get("resample", 3)],
        "mean": given["image_mean"] if standardised else (0, 0, 0),
        "std": given["image_std"] if standardised else (1, 1, 1),
    }


def _card(preprocessing: Preprocessing, config: dict[str, Any], outputs: int) -> Card:
    names = config.get("id2label") or dict(enumerate(config.get("label_names", ())))
    names = {str(index): str(name) for index, name in names.items()}
    first = names.get("0", "tench")
    imagenet = outputs == 1000 and first.startswith(("tench", "LABEL_", wordnet_ids()[0]))
    fallback = wordnet_ids() if imagenet else list(map(placeholder, range(outputs)))
    classes = tuple(names.get(str(index), name) for index, name in enumerate(fallback))
    return Card(preprocessing=preprocessing, classes=classes, imagenet=imagenet)
