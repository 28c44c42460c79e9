"""Each system's train command, on inputs so small that a run takes seconds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.helpers import finished, start


@dataclass(frozen=True)
class Trainer:
    line: list
    using: list
    """A command that reads a run, up to its --run."""
    rate_flag: str
    weights_file: str
    trained_prefix: str = ""
    """Of the names, in that file, of the weights that gradients change."""

    def start(self, out, *flags, **options):
        return start(*self.line, "--out", out, *flags, **options)

    def run(self, out, *flags, **options):
        return finished(self.start(out, *flags, **options))

    def weights(self, out, prefix=""):
        arrays = load_file(Path(out, self.weights_file))
        return np.concatenate([arrays[x].ravel() for x in sorted(arrays) if x.startswith(prefix)])


def tpu_perf(fixture):
    data = "--data", fixture("demo")
    flags = "--collection layout:xla:random --width 16 --context-rounds 0"
    flags += " --steps 60 --validations 6 --configs-per-graph 32"
    return Trainer(
        ["tpu_perf.train", *data, *flags.split()],
        ["tpu_perf.evaluate", *data],
        "--learning-rate",
        "best.safetensors",
    )


def lm(fixture):
    data = "--data", fixture("toy_data")
    flags = "--template {text}: --answer label --tuning qlora --train-precision float32"
    flags += " --stages finetune --row-tokens 32 --batch-tokens 128 --epochs 1 --held-out 8"
    return Trainer(
        ["skipnet", "lm", "train", "--model", fixture("tiny_folder"), *data, *flags.split()],
        ["skipnet", "lm", "evaluate", *data, "--stage", "finetune", "--examples", 8],
        "--finetune-rate",
        "stages/finetune/best.safetensors",
    )


def vision(fixture):
    data = "--data", fixture("colours")
    flags = "--prune 0 --bits 32 --finetune-epochs 2"
    return Trainer(
        [
            "skipnet",
            "vision",
            "compress",
            "--model",
            fixture("resnet_folder"),
            *data,
            *flags.split(),
        ],
        ["skipnet", "vision", "evaluate", *data],
        "--finetune-rate",
        "model.safetensors",
    )


def essays(fixture):
    data = "--data", fixture("essay_file")
    flags = "--window 64 --epochs 3 --skip 0 --precision float32 --method paper --tuning full"
    return Trainer(
        ["skipnet", "essays", "train", "--model", fixture("bert_folder"), *data, *flags.split()],
        ["skipnet", "essays", "evaluate", *data],
        "--learning-rate",
        "best.safetensors",
        "tuned/",
    )


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(
            make, id=make.__name__, marks=pytest.mark.xdist_group(f"train {make.__name__}")
        )
        for make in (tpu_perf, lm, vision, essays)
    ],
)
def trainer(request):
    return request.param(request.getfixturevalue)


@pytest.fixture(scope="session")
def undisturbed(trainer, tmp_path_factory):
    """The run of one process with one device."""
    done = trainer.run(out := tmp_path_factory.mktemp("undisturbed"))
    assert done.returncode == 0, done.stderr
    return out
