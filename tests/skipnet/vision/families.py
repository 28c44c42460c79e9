"""Tiny random CNNs of each family, built by timm and torchvision, and their ONNX files."""

import warnings
from functools import partial

import timm.models as models
import torch
import torchvision
from timm.models._efficientnet_builder import decode_arch_def
from timm.models.regnet import RegNetCfg
from torch import nn

from tests.skipnet.vision.small import SIZE

CLASSES = 7


def _mobile(kind, blocks, **settings):
    arguments = decode_arch_def([[block] for block in blocks])
    return kind(arguments, CLASSES, stem_size=16, num_features=48, **settings)


def _resnet(**settings):
    return models.ResNet(
        models.resnet.Bottleneck, (2, 1, 1, 1), CLASSES, channels=(32, 32, 48, 48), **settings
    )


def _vgg():
    """Its classifier reads a flattened map."""
    model = torchvision.models.VGG(
        torchvision.models.vgg.make_layers([24, "M", 48, "M", 48, "M"], True)
    )
    model.avgpool = nn.AdaptiveAvgPool2d(4)
    model.classifier = nn.Sequential(
        nn.Linear(48 * 16, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, CLASSES)
    )
    return model


FAMILIES = {
    "resnet-d": partial(_resnet, stem_type="deep", stem_width=16, avg_down=True),
    "se-resnext": partial(_resnet, cardinality=8, base_width=16, block_args={"attn_layer": "se"}),
    "mobilenet v2": partial(
        _mobile,
        models.EfficientNet,
        ["ds_r1_k3_s1_c16", "ir_r2_k3_s2_e4_c24"],
        act_layer=nn.ReLU6,
        pad_type="same",
    ),
    "mobilenet v3": partial(
        _mobile,
        models.MobileNetV3,
        ["ir_r1_k3_s2_e3_c24_nre", "ir_r1_k5_s1_e4_c24_se0.25"],
        act_layer=nn.Hardswish,
        se_layer=partial(models._efficientnet_blocks.SqueezeExcite, gate_layer="hard_sigmoid"),
    ),
    "efficientnet": partial(
        _mobile, models.EfficientNet, ["ir_r2_k3_s2_e4_c24_se0.25"], act_layer=nn.SiLU
    ),
    "regnet": lambda: models.RegNet(
        RegNetCfg(depth=5, w0=48, wa=30, wm=1.5, group_size=8, se_ratio=0.25, stem_width=16),
        num_classes=CLASSES,
    ),
    "densenet": partial(torchvision.models.DenseNet, 24, (2, 2), 24, 2, num_classes=CLASSES),
    "vgg": _vgg,
}


def randomised(model):
    """The usual start, with zero gains and unit variances, would hide a part in the wrong place."""
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.weight.data, module.running_var):
                values.uniform_(0.5, 1.5)
            for values in (module.bias.data, module.running_mean):
                values.normal_(0, 0.3)
        elif isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, a=0.5)
            if module.bias is not None:
                module.bias.data.normal_(0, 0.1)
    return model.eval()


def export(model, path, shape=(1, 3, SIZE, SIZE), dynamo=False):
    """The older exporter takes a fraction of a second, and the newer one several."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(randomised(model), torch.zeros(shape), path, dynamo=dynamo, verbose=False)
    return path
