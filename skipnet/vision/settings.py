"""What a user can choose about compression. Importing this does not import JAX."""

from dataclasses import dataclass
from typing import Annotated, Final, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from runkit.settings import Fraction, Positive
from skipnet.vision.card import Side

Budget = Literal["macs", "parameters"]
Bits = Literal[2, 3, 4, 5, 6, 7, 8]
FLOAT_BITS: Final = 32


@dataclass(frozen=True, kw_only=True)
class CompressSettings:
    """The settings of `compress`. Each is also a flag, and a key of a recipe."""

    model: str = "microsoft/resnet-50"
    """A float ONNX file, a Hugging Face name, a model's folder, an earlier run, or that run's
    dense.safetensors."""
    preprocessing: str | None = None
    """For an ONNX file that does not state it: imagenet, signed, unit, bytes, or a TOML file."""
    image_size: Side | None = None
    """Take images of this side, and not the model's own. MACs fall with its square."""
    crop: Annotated[float, Field(ge=0.5, le=1)] | None = None
    """The share of an image's shorter side that the model sees. By default, the model's own."""
    new_head: bool | None = None
    """Fit a new head to the classes, and fine-tune. By default, only if its own does not fit."""
    prune: Fraction | None = None
    """The share of the budget to remove. By default, as much as --tolerance allows."""
    speed_up: Annotated[float, Field(ge=1, le=1000)] | None = None
    """In place of --prune: run this many times as fast as the given model, on this machine."""
    megabytes: Positive | None = None
    """In place of --prune: the most that the ONNX file may take."""
    budget: Budget = "macs"
    tolerance: Annotated[float, Field(ge=0, le=100)] = 1.0
    """With none of those three: the most that top-1 may fall below the full model's, in points."""
    judge_by: Literal["auto", "labels", "agreement"] = "auto"
    """auto takes labels where there are at least 1,000 that the model has not seen."""
    bits: Literal[Bits, 32] = 8
    """Of the weights; 32 leaves the model in float32."""
    activation_bits: Bits = 8
    mean_bits: Annotated[float, Field(gt=2, lt=8)] | None = None
    """Mix --bits with 8, by each layer's measured sensitivity, to this mean width."""
    strategy: Literal["prune-first", "quantise-first", "joint"] = "prune-first"

    importance: Literal["fisher", "magnitude"] = "fisher"
    prune_step: Annotated[float, Field(ge=0.01, le=1)] = 0.1
    """The share of the budget that each round removes."""
    low_rank: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of each round's saving that comes from splitting convolutions into two of lower
    rank, and not from removing channels and blocks."""
    reconstruct: bool = True
    """Refit every layer by least squares after each round."""
    spare_last_stage: bool | None = None
    """Prune it last, and do not retrain it. Its channels answer to few classes each, so by default
    it is spared when there are under 10 calibration images for each class."""
    calibration_images: Annotated[int, Field(ge=8, le=4096)] = 512
    """For reconstruction. Ranking takes half as many, and the activations' ranges a quarter."""

    seed: NonNegativeInt = 0
    max_minutes: Positive | None = None
    """Rounds are merged and training is shortened to fit this."""
    finetune_epochs: NonNegativeFloat = 2
    """Of the whole network, after a new head is fitted to new classes."""
    round_epochs: NonNegativeFloat = 0
    """Of retraining between rounds. The joint strategy needs some."""
    recover_epochs: NonNegativeFloat = 2
    """Of retraining after the last round."""
    qat_epochs: NonNegativeFloat | None = None
    """Of quantisation-aware training: by default 1 under 8 bits, and otherwise none."""
    batch_size: PositiveInt = 16
    finetune_rate: Positive = 3e-4
    """Like the other rates, Adam's peak, as a share of each filter's typical weight."""
    retrain_rate: Positive = 4e-4
    qat_rate: Positive = 4e-4
    label_weight: Annotated[float, Field(ge=0, le=1)] | None = None
    """The labels' share of the retraining loss, beside distillation. By default 0.3 for new
    classes, and otherwise 0."""
    rounding_weight: NonNegativeFloat = 30
    """Of the regulariser that draws weights to their rounded values."""
    sparsity_weight: NonNegativeFloat = 10
    """Of the joint strategy's group lasso."""
