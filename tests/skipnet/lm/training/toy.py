from dataclasses import replace

from skipnet.lm.api import ChoiceSettings, TrainedRun, TrainSettings, train

TOY = TrainSettings(
    template="Judge:\n{text}\n",
    answer="label",
    epochs=6,
    row_tokens=64,
    batch_tokens=128,
    rank=8,
    bottleneck=4,
    finetune_rate=1e-2,
    joint_rate=5e-3,
    joint_length=0.5,
)


def train_toy(settings, folder, data, out, **options):
    options = {"choice": ChoiceSettings(precision="float32")} | options
    train(replace(settings, model=str(folder)), data, out, **options)
    return TrainedRun.open(out)
