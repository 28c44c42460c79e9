"""A small random ResNet, and simulated images whose colour is their class."""

import numpy as np
import torch
import transformers
from PIL import Image

SIZE = 32
COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (210, 50, 40)}


def save_resnet(folder, **settings):
    torch.manual_seed(0)
    shape = {"embedding_size": 16, "hidden_sizes": [128, 192], "depths": [2, 1], "num_labels": 7}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**shape | settings))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for values in (module.weight.data, module.running_var):
                values.uniform_(0.5, 1.5)
            for values in (module.bias.data, module.running_mean):
                values.normal_(0, 0.3)
    model.save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(
        size={"shortest_edge": SIZE}, crop_pct=0.8
    ).save_pretrained(folder)
    return model.eval()


def save_colours(folder, count, seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.clip(rng.normal(colour, 60, (6, 8, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((56, 42)).save(folder / name / f"{number}.png")


def random_images(count=4, size=SIZE):
    return np.random.default_rng(0).normal(size=(count, size, size, 3)).astype(np.float32)
