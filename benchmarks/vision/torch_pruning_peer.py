"""Torch-Pruning (Fang et al. 2023) with a run's input, MACs and training. It stays in float32.

python -m benchmarks.vision.torch_pruning_peer DATA RUN, for a run of a transformers ResNet.
"""

import copy
import itertools
import math
import sys

import numpy as np
import torch
import torch_pruning as tp
import transformers
from torch.nn import functional

from benchmarks.common import show
from runkit.training.epochs import shuffled
from skipnet.hub import model_folder
from skipnet.vision.api import CompressedRun
from skipnet.vision.data.images import batches
from skipnet.vision.data.reading import read_dataset
from skipnet.vision.data.transforms import random_crop
from skipnet.vision.inference.evaluation import accuracy
from skipnet.vision.model.losses import TEMPERATURE

IMPORTANCES = {
    "magnitude": tp.importance.GroupMagnitudeImportance,
    "taylor": tp.importance.GroupTaylorImportance,
}
RATES = 2e-5, 1e-4
SAMPLE, TRIAL_STEPS, BISECTIONS = 64, 20, 7


def tensor(pixels, preprocessing):
    return torch.from_numpy(preprocessing.standardised(pixels)).permute(0, 3, 1, 2)


def macs_of(model, example):
    """Counted as ours are: the products of convolutions and linear layers."""
    counts = []

    def count(module, _, output):
        counts.append(output[0].numel() * module.weight[0].numel())

    layers = (x for x in model.modules() if isinstance(x, torch.nn.Conv2d | torch.nn.Linear))
    hooks = [layer.register_forward_hook(count) for layer in layers]
    model(example)
    for hook in hooks:
        hook.remove()
    return sum(counts)


def pruned_to(dense, macs, example, importance, everywhere):
    """With the least ratio that meets `macs`."""

    def pruned(ratio):
        model = copy.deepcopy(dense)
        for own, given in zip(model.parameters(), dense.parameters(), strict=True):
            own.grad = given.grad.clone()
        tp.pruner.BasePruner(
            model,
            example,
            IMPORTANCES[importance](),
            pruning_ratio=ratio,
            global_pruning=everywhere,
            isomorphic=everywhere,
            round_to=8,
            ignored_layers=[model.classifier[-1]],
            output_transform=lambda output: output.logits,
        ).step()
        return model

    low, high = 0, 0.64
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if macs_of(pruned(middle), example) <= macs else (middle, high)
    return pruned(high)


def distillation(wanted, logits):
    target, found = (functional.log_softmax(x / TEMPERATURE, -1) for x in (wanted, logits))
    return TEMPERATURE**2 * functional.kl_div(found, target, reduction="batchmean", log_target=True)


@torch.no_grad()
def logits_of(model, images):
    return torch.cat([model(batch).logits for batch in images])


def trained(model, teacher, batch_at, steps, rate):
    """Batch norm keeps its statistics, since batches are small."""
    model = copy.deepcopy(model)
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps, pct_start=0.1)
    for batch in map(batch_at, range(steps)):
        optimiser.zero_grad()
        distillation(logits_of(teacher, [batch]), model(batch).logits).backward()
        optimiser.step()
        schedule.step()
    return model


def main(data, path):
    (train, val), run = read_dataset(data), CompressedRun.open(path)
    ours, settings = run.model(), run.directory.description["settings"]
    preprocessing, size = ours.card.preprocessing, settings["batch_size"]
    dense = transformers.ResNetForImageClassification.from_pretrained(
        model_folder(settings["model"])
    )

    def centred(images):
        return [tensor(x, preprocessing) for x in batches(images.sources, preprocessing, 32)]

    def batch_at(step):
        rng, numbers = np.random.default_rng(step), range(step * size, (step + 1) * size)
        sources = (train.sources[shuffled(len(train), 0, number)] for number in numbers)
        return tensor(
            np.stack([random_crop(x, preprocessing, rng) for x in sources]), preprocessing
        )

    sample, judging = (centred(train.sample(SAMPLE, seed)) for seed in (1, 2))
    wanted, example = logits_of(dense, judging), sample[0][:1]
    for batch in sample:
        logits = dense(batch).logits
        functional.cross_entropy(logits, logits.argmax(1)).backward()

    def loss(model):
        return float(distillation(wanted, logits_of(model, judging)))

    candidates = {}
    for importance, everywhere in itertools.product(IMPORTANCES, (False, True)):
        model = candidates[importance, everywhere, "old norms"] = pruned_to(
            dense, ours.macs, example, importance, everywhere
        )
        candidates[importance, everywhere, "new norms"] = model = copy.deepcopy(model)
        torch.optim.swa_utils.update_bn(sample, model)
    losses = {choice: loss(model) for choice, model in candidates.items()}
    model = candidates[choice := min(losses, key=losses.get)]
    if steps := math.ceil(settings["recover_epochs"] * len(train) / size):
        rate = min(RATES, key=lambda x: loss(trained(model, dense, batch_at, TRIAL_STEPS, x)))
        model = trained(model, dense, batch_at, steps, rate)
    show(
        "torch-pruning",
        **accuracy(logits_of(model, centred(val)).numpy(), val.labelled_for(ours.card).labels),
        macs=macs_of(model, example),
        our_macs=ours.macs,
        steps=steps,
        choice=choice,
        losses=list(losses.items()),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
