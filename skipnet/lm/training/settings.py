"""What a user can choose about training. Importing this does not import JAX."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from runkit.settings import Fraction, Positive, part_of
from skipnet.lm.settings import MAX_ROWS
from skipnet.settings import Names, Precision, Tuning

StageName = Literal[
    "finetune",
    "calibrate",
    "adapters",
    "pretrain",
    "reinforce",
    "joint",
    "dense",
    "pruned",
    "static",
    "static_pretrained",
    "reinforce_plain",
]


@dataclass(frozen=True, kw_only=True)
class ChoiceSettings:
    """How the finished run picks its setting. A new value chooses again, with no retraining."""

    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    """The most that the score may fall below the full model's, in points, on every task."""
    precision: Precision = "int8"
    batch_size: Annotated[int, Field(ge=1, le=MAX_ROWS)] = 8
    """At which score and speed are measured."""
    voting: bool = False
    """Measure with a batch's majority deciding each layer, for a run that will be used so."""
    shortlist: bool = False
    """Let the skipping models write only tokens that occur in the training answers."""
    draft: bool = True
    """Train a draft head for the chosen model, if its task is to write text."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """Everything that a run's weights depend on, apart from its data."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face name or a local folder."""
    task: Names = ()
    """sst2, mrpc, rte, cola, qnli, multi30k, iwslt, a pair such as en-zh, instructions, chat, or
    any name with --template. Several are mixed into one model."""
    template: str | None = None
    """Your own task's prompt, with {column} fields."""
    answer: str | None = None
    """Your own task's answer column."""
    chat: bool = False
    """Put prompts in the model's chat template, which makes them longer."""
    max_examples: PositiveInt | None = None
    """Train on at most this many of each task."""
    held_out: PositiveInt = 500
    """Examples of each task on which to choose the setting; at most a fifth of them."""

    skip: Fraction = 0.3
    """The share of layers to aim at skipping, and that a static mask skips."""
    layer_cost: NonNegativeFloat = 0.0
    """The paper's lambda, in nats for each layer run. If set, it steers in place of --skip."""
    distillation: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The share of the pruned model's loss that is its divergence from the dense model."""
    tuning: Tuning = "lora"
    rank: PositiveInt = 16
    bottleneck: PositiveInt = 16
    """The adapters' width."""
    train_precision: Precision | None = None
    """Of the frozen weights' products: by default bfloat16, but int8 for lora on a CPU."""

    seed: NonNegativeInt = 0
    max_minutes: Positive | None = None
    """For the stages that are asked for. Each gets its share, and its schedule fits that."""
    epochs: Positive | None = None
    """Of the first fine-tuning. By default 1, or up to 5 where the examples are few."""
    adapters_length: Positive = 0.05
    """Like the other lengths, as a multiple of the first fine-tuning's."""
    pretrain_length: Positive = 0.04
    reinforce_length: Positive = 0.06
    joint_length: Positive = 1.0
    """Of the joint, pruned, dense and static stages, which train on the same batches."""
    dense_length: Positive | None = None
    """Gives the dense baseline another length, since it has no cut to heal."""
    finetune_rate: Positive = 1.5e-3
    """Like the other rates, AdamW's peak."""
    adapters_rate: Positive = 1e-3
    pretrain_rate: Positive = 3e-4
    reinforce_rate: Positive = 1e-3
    joint_rate: Positive = 1.2e-3
    dense_rate: Positive | None = None
    """Gives the dense baseline another rate than --joint-rate."""
    batch_tokens: PositiveInt = 768
    """In each step. Gradients accumulate over one packed row at a time on a CPU, and over up to
    2,048 tokens on each accelerator."""
    row_tokens: PositiveInt | None = None
    """Of a packed row. By default what the longest example needs, from 256 to 1,024."""
    rematerialise: bool = False
    """Recompute each layer in the backward pass, to save memory."""

    warm_start: bool = True
    """Fine-tune with no skipping first, and start every other stage from that."""
    calibrate: bool = True
    """Start the controllers at the least useful layers, and let them draw the masks of stages 1
    and 2. Otherwise stage 1 skips nothing, and stage 2 draws every layer alike."""
    consistency: NonNegativeFloat = 0.3
    """The weight of stage 2's three KL terms."""
    samples: Annotated[int, Field(ge=2)] = 4
    """Masks that REINFORCE draws for each example; the others are each one's baseline."""
    similarity: Annotated[float, Field(ge=-1, le=1)] = 0.95
    """The cosine above which a layer counts as similar to the last."""
    similarity_boost: Fraction = 0.05
    """What a run of similar layers adds to the next one's probability of being skipped."""
    joint_gradient: Literal["pathwise", "reinforce"] = "pathwise"
    """How stage 4 estimates the controllers' gradient."""
    final_task_weight: Positive = 0.5
    """The task loss's weight falls from 1 to this during stage 4."""


@dataclass(frozen=True, kw_only=True)
class Recipe(ChoiceSettings, TrainSettings):
    """What a TOML recipe can hold."""

    stages: tuple[StageName, ...] = ()
    """Run these, and those that they need. By default: pruned, and so dense."""

    def arguments(self) -> dict[str, Any]:
        """As `train` takes them."""
        settings, choice = part_of(self, TrainSettings), part_of(self, ChoiceSettings)
        return {"settings": settings, "choice": choice, "stages": self.stages}
