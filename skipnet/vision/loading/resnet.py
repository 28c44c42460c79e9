"""Plain ResNets, as transformers and timm store them."""

import re
from pathlib import Path
from typing import Any

from skipnet.vision.loading.weights import Weights
from skipnet.vision.model.graph import FEATURES, HEAD, IMAGE, STEM, Node
from skipnet.vision.model.network import ConvNet

TIMM_RESNETS = r"(wide_)?resnet(18|26|34|50|101|152)(_2)?"
_BLOCK = r"resnet\.encoder\.stages\.(\d+)\.layers\.(\d+)"


def load_resnet(folder: Path, config: dict[str, Any]) -> ConvNet:
    weights = Weights(folder, _timm_name)
    nodes = [Node(STEM, IMAGE, "conv", 2, "relu"), Node("pool", STEM, "max_pool", 2)]
    arrays = {STEM: weights.conv("conv1", "bn1"), HEAD: weights.conv("fc")}
    for stage in weights.numbers("layer{}.", 1):
        for index in weights.numbers(f"layer{stage}.{{}}."):
            stored, block = f"layer{stage}.{index}", f"stage{stage}.{index}"
            convs = weights.numbers(f"{stored}.conv{{}}.", 1)
            halves = index == 0 and (stage > 1 or bool(config.get("downsample_in_first_stage")))
            strided = 2 if len(convs) == 3 and not config.get("downsample_in_bottleneck") else 1
            source = shortcut = nodes[-1].name
            if f"{stored}.downsample.0.weight" in weights.unread:
                nodes.append(Node(shortcut := f"{block}.shortcut", source, stride=1 + halves))
                arrays[shortcut] = weights.conv(f"{stored}.downsample.0", f"{stored}.downsample.1")
            for number in convs:
                name, stride = f"{block}.conv{number}", 1 + (halves and number == strided)
                added = shortcut if number == convs[-1] else None
                nodes.append(Node(name, source, "conv", stride, "relu", added))
                arrays[source := name] = weights.conv(
                    f"{stored}.conv{number}", f"{stored}.bn{number}"
                )
    weights.finish()
    nodes += [Node(FEATURES, nodes[-1].name, "mean_pool"), Node(HEAD, FEATURES)]
    return ConvNet(nodes, arrays)


def _timm_name(name: str) -> str:
    """For a tensor of transformers, the name that timm and torchvision give it."""
    name = re.sub(_BLOCK, lambda match: f"layer{int(match[1]) + 1}.{match[2]}", name)
    name = name.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
    for part, short, place in (("convolution", "conv", 0), ("normalization", "bn", 1)):
        name = name.replace(f"shortcut.{part}", f"downsample.{place}")
        for number in range(3):
            name = name.replace(f"layer.{number}.{part}", f"{short}{number + 1}")
    return name
