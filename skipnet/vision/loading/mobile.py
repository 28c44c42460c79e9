"""MobileNets and EfficientNets, as timm stores them. All are stacks of inverted residuals."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from skipnet.vision.loading.weights import Arrays, Weights
from skipnet.vision.model.graph import FEATURES, HEAD, IMAGE, STEM, Activation, Node
from skipnet.vision.model.network import ConvNet


class Family(NamedTuple):
    """What a checkpoint's tensors do not tell."""

    strides: tuple[int, ...]
    """Of each stage's first block."""
    activation: Activation
    relu_stages: int = 0
    """So many come first, and have ReLU in place of `activation`."""
    squeeze: Activation = "relu"
    excite: Activation = "hard_sigmoid"


_FAMILIES = {
    r"efficientnet_b[0-4]": Family((1, 2, 2, 2, 1, 2, 1), "silu", 0, "silu", "sigmoid"),
    r"mobilenetv2_\d+": Family((1, 2, 2, 2, 1, 2, 1), "relu6"),
    r"mobilenetv3_large_\d+": Family((1, 2, 2, 2, 1, 2, 1), "hard_swish", 3),
    r"mobilenetv3_small_\d+": Family((2, 2, 2, 1, 2, 1), "hard_swish", 2),
}


def family_of(architecture: str) -> Family | None:
    return next((f for name, f in _FAMILIES.items() if re.fullmatch(name, architecture)), None)


def load_mobile(folder: Path, family: Family) -> ConvNet:
    weights = Weights(folder)
    nodes: list[Node] = []
    arrays: dict[str, Arrays] = {}

    def conv(stored: str, norm: str | None, name: str | None = None, **wiring: Any) -> str:
        arrays[name := name or stored] = weights.conv(stored, norm)
        nodes.append(Node(name, nodes[-1].name if nodes else IMAGE, **wiring))
        return name

    def block(name: str, stride: int, activation: Activation) -> None:
        def part(role: str, **wiring: Any) -> str:
            return conv(f"{name}.{role}", f"{name}.bn{next(norms)}", **wiring)

        source, norms = nodes[-1].name, iter((1, 2, 3))
        if f"{name}.conv.weight" in weights.unread:
            part("conv", activation=activation)
            return
        if expands := f"{name}.conv_pwl.weight" in weights.unread:
            part("conv_pw", activation=activation)
        filtered = part("conv_dw", stride=stride, activation=activation, grouped=True)
        if f"{name}.se.conv_reduce.weight" in weights.unread:
            nodes.append(Node(f"{name}.se.pool", filtered, "mean_pool"))
            conv(f"{name}.se.conv_reduce", None, activation=family.squeeze)
            gate = conv(f"{name}.se.conv_expand", None, activation=family.excite)
            nodes.append(Node(f"{name}.se", filtered, "gate", other=gate))
        last = part("conv_pwl" if expands else "conv_pw")
        if stride == 1 and len(arrays[last][1]) == len(arrays[source][1]):
            nodes[-1] = nodes[-1]._replace(other=source)

    conv("conv_stem", "bn1", STEM, stride=2, activation=family.activation)
    for stage, stride in enumerate(family.strides):
        activation = "relu" if stage < family.relu_stages else family.activation
        for index in weights.numbers(f"blocks.{stage}.{{}}."):
            block(f"blocks.{stage}.{index}", 1 if index else stride, activation)
    # MobileNetV3 pools before its last convolution, and the others after it.
    if pools_last := "bn2.weight" in weights.unread:
        conv("conv_head", "bn2", activation=family.activation)
    nodes.append(Node(FEATURES, nodes[-1].name, "mean_pool"))
    if not pools_last:
        conv("conv_head", None, activation=family.activation)
    conv("classifier", None, HEAD)
    weights.finish()
    return ConvNet(nodes, arrays)
