"""The stages of a run: what each starts from, what it trains, and for how long."""

from collections.abc import Iterable
from typing import NamedTuple, TypedDict

from skipnet.lm.training.settings import StageName, TrainSettings
from skipnet.lm.training.tunable import Group
from skipnet.transformer.policies import FixedLayers, Learned, NoSkipping, Policy, StaticCut

COMPARED_WITH: dict[StageName, StageName] = {
    "dense": "joint",
    "pruned": "joint",
    "static": "joint",
    "static_pretrained": "joint",
    "reinforce_plain": "reinforce",
}
"""A baseline trains on the batches of the stage that it is compared with."""
DEFAULT_STAGES: tuple[StageName, ...] = ("pruned",)
"""The shortest route to a usable model."""
TEACHER_COST = 0.5
"""Of a forward pass, relative to a training step."""


class Stage(NamedTuple):
    parent: StageName | None
    trains: tuple[Group, ...]
    length: float
    """As a multiple of the first fine-tuning's."""
    learning_rate: float
    cost: float = 1
    """Of a step, relative to plain fine-tuning."""
    reads: tuple[StageName, ...] = ()
    """Stages that must have finished, though it does not start from their weights."""


class StageResult(TypedDict, total=False):
    steps: int
    seconds: float
    input_wait_fraction: float
    best_step: int
    least_useful_layers: list[int]
    """Of `calibrate`, which takes no steps."""
    skipped_layers: list[int]
    """Of `pruned`."""


def stages_of(s: TrainSettings) -> dict[StageName, Stage]:
    """In the order in which they run. The last three are baselines."""
    start: StageName | None = "finetune" if s.warm_start else None
    both: tuple[Group, ...] = ("backbone", "adapters")
    reinforce = Stage("pretrain", ("gates",), s.reinforce_length, s.reinforce_rate, s.samples / 2)
    joint_cost = s.samples if s.joint_gradient == "reinforce" else 1
    pruned_cost = 1 - s.skip + TEACHER_COST * bool(s.distillation)
    dense_length = s.dense_length or s.joint_length
    stages: dict[StageName, Stage] = {
        "finetune": Stage(None, ("backbone",), 1, s.finetune_rate),
        "calibrate": Stage(start, ("gates",), 0, 0),
        "adapters": Stage("calibrate", ("adapters",), s.adapters_length, s.adapters_rate),
        "pretrain": Stage("adapters", both, s.pretrain_length, s.pretrain_rate, 3),
        "reinforce": reinforce,
        "joint": Stage("reinforce", (*both, "gates"), s.joint_length, s.joint_rate, joint_cost),
        "dense": Stage(start, ("backbone",), dense_length, s.dense_rate or s.joint_rate),
        "pruned": Stage(
            start, ("backbone",), s.joint_length, s.joint_rate, pruned_cost, ("dense",)
        ),
        "static": Stage(start, ("backbone",), s.joint_length, s.joint_rate),
        "static_pretrained": Stage("pretrain", both, s.joint_length, s.joint_rate),
        "reinforce_plain": reinforce,
    }
    return {name: stage for name, stage in stages.items() if s.warm_start or name != "finetune"}


def lineage(settings: TrainSettings, name: StageName | None) -> list[StageName]:
    """The stages whose results make up `name`'s model, oldest first."""
    return [] if name is None else [*lineage(settings, stages_of(settings)[name].parent), name]


def needed_for(settings: TrainSettings, names: Iterable[StageName]) -> list[StageName]:
    """These stages and all that must finish before them, in the order in which they run."""
    stages, wanted = stages_of(settings), set(names)
    for name in reversed(stages):
        if name in wanted:
            wanted |= {*lineage(settings, name), *stages[name].reads}
    return [name for name in stages if name in wanted]


def policy_of(stage: StageName, settings: TrainSettings, pruned: Iterable[int] = ()) -> Policy:
    """The policy under which a stage's model is meant to run. `pruned` is that stage's mask."""
    if stage == "pruned":
        return FixedLayers(tuple(sorted(pruned)))
    if stage in ("finetune", "dense"):
        return NoSkipping()
    return StaticCut(settings.skip) if stage.startswith("static") else Learned()
