"""What a user can choose. Importing this does not import JAX."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from runkit.settings import Fraction, Positive
from skipnet.settings import Names, Precision


@dataclass(frozen=True, kw_only=True)
class EssayColumns:
    """Where a table holds its essays. A column that is not named is found by its usual names."""

    text_column: str | None = None
    prompt_column: str | None = None
    """Give "" to treat all the essays as one prompt."""
    score_range: Names = ()
    """LOW:HIGH or LOW:HIGH:STEP, after PROMPT= to give it for one prompt. In training it is by
    default what the file holds; afterwards it is needed for a prompt that the run has not seen."""


@dataclass(frozen=True, kw_only=True)
class ScoredColumns(EssayColumns):
    """Where a table holds its essays and their human scores."""

    score_column: Names = ()
    """Name several to score traits. The first gives the headline."""
    rater_column: Names = ()
    """Two people's own scores for each score column, to report their agreement."""
    group_column: Names = ()
    """Report differences between the subgroups that these columns name."""
    grades: Names | None = None
    """Scores that are not numbers, from the lowest to the highest. Letter grades, CEFR levels
    and a few other usual ones need no list."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings(ScoredColumns):
    """Everything that `train` can be told. Each field is also a flag and a key of a recipe."""

    model: str = "distilbert/distilbert-base-uncased"
    """A DistilBERT's Hugging Face name or folder."""
    layers: PositiveInt | None = None
    """Use only this many of its layers, from the first. Then none is skipped."""
    fold: NonNegativeInt | None = None
    """Split by the ids in --folds, and not at random."""
    id_column: str | None = None
    """What the folds' ids refer to."""
    source_column: Names | None = None
    """Columns with the text of the prompt or of its reading passage, so that pasting it into an
    essay gains nothing. By default, those with the usual names."""

    method: Literal["default", "paper"] = "default"
    """The paper's cuts an essay at one window, and rounds a dense head's output on [CLS]."""
    tuning: Literal["lora", "full", "frozen"] | None = None
    """By default lora. Under 1,000 essays, the default is to leave DistilBERT frozen, to train on
    every essay, and to report by cross-validation."""
    rank: PositiveInt = 16
    window: Annotated[int, Field(ge=16)] = 256
    """How many tokens attend to each other. A longer essay takes several windows."""
    hidden_widths: tuple[PositiveInt, ...] = ()
    """Of the dense head that training uses."""
    dropout: Fraction = 0

    seed: NonNegativeInt = 0
    max_minutes: Positive | None = None
    """Training is shortened, and the heads are fitted to fewer essays, to fit this."""
    epochs: Positive = 1
    batch_size: PositiveInt = 16
    """Essays in a step, on average."""
    learning_rate: Positive = 5e-4

    skip: Fraction = 0.5
    """The share of layers that fast scoring skips: those just below the last."""
    precision: Precision | None = None
    """Of scoring. By default int8 if that is within --tolerance, and otherwise float32."""
    tolerance: Annotated[float, Field(ge=0, le=1)] = 0.003
    """The most that the score may fall below the full model's, in QWK on the validation part."""
