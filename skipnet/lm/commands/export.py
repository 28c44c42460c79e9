"""python -m skipnet lm export"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runkit.cli.command import Options, Result
from skipnet.lm.commands.model_flags import ModelFlags
from skipnet.lm.training.settings import StageName


@dataclass(frozen=True, kw_only=True)
class Source:
    """Those of the model's flags that a checkpoint can express."""

    model: str | None = None
    """A Hugging Face name or a local folder."""
    run: Path | None = None
    """A trained run, at the setting that it chose. Add --model if its base model has moved."""
    dense: bool = False
    """Export the run's dense baseline."""
    stage: StageName | None = None
    """Export this stage's model from the run."""
    policy: Literal["none", "static", "calibrated", "layers"] | None = None
    """Which layers to remove: by default none, or those that the stage skips."""
    skip: float | None = None
    """For static and calibrated: the share of layers to remove."""
    calibration: Path | None = None
    """For calibrated: a text on which to find the least useful layers."""
    layers: tuple[int, ...] | None = None
    """For layers: the ones to remove, counted from 0."""
    whole_head: bool = False
    """Ignore the run's shortlist."""


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Write a model as a folder that transformers loads, with LoRA merged and layers removed."""

    source: Source
    out: Path
    """A new or empty folder."""


def main(flags: Flags) -> Result:
    source = flags.source
    policy = ModelFlags(**vars(source)).named_policy()
    from skipnet.lm.runs.export import export
    from skipnet.lm.runs.trained import TrainedRun

    model = TrainedRun.open(source.run, source.model) if source.run else str(source.model)
    stage = "dense" if source.dense else source.stage
    return dict(export(model, flags.out, stage=stage, policy=policy, whole_head=source.whole_head))


def describe(result: Result) -> str:
    total = result["layers"] + len(result["removed_layers"])
    size = f"{result['layers']} of {total} layers, {result['megabytes']:,.0f} MB"
    return "\n".join([f"wrote {result['out']}: {size}", *result["notes"]])
