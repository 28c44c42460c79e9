"""The stages of a run: what each starts from, what it trains, and for how long."""

from typing import NamedTuple, TypedDict

from skipnet.lm.training.settings import StageName, TrainSettings
from skipnet.lm.training.tunable import Group
from skipnet.transformer.policies import Learned, NoSkipping, Policy, StaticCut

COMPARED_WITH: dict[StageName, StageName] = {
    "dense": "joint",
    "static": "joint",
    "static_pretrained": "joint",
    "reinforce_plain": "reinforce",
}
"""A baseline trains on the batches of the stage that it is compared with."""


class Stage(NamedTuple):
    parent: StageName | None
    trains: tuple[Group, ...]
    length: float
    """As a multiple of the first fine-tuning's."""
    learning_rate: float
    cost: float = 1
    """Of a step, relative to plain fine-tuning."""


class StageResult(TypedDict, total=False):
    steps: int
    seconds: float
    input_wait_fraction: float
    best_step: int
    least_useful_layers: list[int]
    """Of `calibrate`, which takes no steps."""


def stages_of(s: TrainSettings) -> dict[StageName, Stage]:
    """In the order in which they run. The last four are baselines."""
    start: StageName | None = "finetune" if s.warm_start else None
    both: tuple[Group, ...] = ("backbone", "adapters")
    reinforce = Stage("pretrain", ("gates",), s.reinforce_length, s.reinforce_rate, s.samples / 2)
    joint_cost = s.samples if s.joint_gradient == "reinforce" else 1
    dense_length = s.dense_length or s.joint_length
    stages: dict[StageName, Stage] = {
        "finetune": Stage(None, ("backbone",), 1, s.finetune_rate),
        "calibrate": Stage(start, ("gates",), 0, 0),
        "adapters": Stage("calibrate", ("adapters",), s.adapters_length, s.adapters_rate),
        "pretrain": Stage("adapters", both, s.pretrain_length, s.pretrain_rate, 3),
        "reinforce": reinforce,
        "joint": Stage("reinforce", (*both, "gates"), s.joint_length, s.joint_rate, joint_cost),
        "dense": Stage(start, ("backbone",), dense_length, s.dense_rate or s.joint_rate),
        "static": Stage(start, ("backbone",), s.joint_length, s.joint_rate),
        "static_pretrained": Stage("pretrain", both, s.joint_length, s.joint_rate),
        "reinforce_plain": reinforce,
    }
    return {name: stage for name, stage in stages.items() if s.warm_start or name != "finetune"}


def lineage(settings: TrainSettings, name: StageName | None) -> list[StageName]:
    """The stages whose results make up `name`'s model, oldest first."""
    return [] if name is None else [*lineage(settings, stages_of(settings)[name].parent), name]


def policy_of(stage: StageName, settings: TrainSettings) -> Policy:
    """The policy under which a stage's model is meant to run."""
    if stage in ("finetune", "dense"):
        return NoSkipping()
    return StaticCut(settings.skip) if stage.startswith("static") else Learned()
