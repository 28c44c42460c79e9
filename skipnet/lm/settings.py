"""What a user can choose about decoding. Importing this does not import JAX."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt

from runkit.settings import Positive

MAX_ROWS = 1024
MAX_DRAFT_TOKENS = 7
SEEDS = 2**31


@dataclass(frozen=True, kw_only=True)
class DecodeSettings:
    """How tokens are chosen."""

    max_new_tokens: Annotated[int, Field(ge=1)] = 128
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """0 is greedy; anything higher samples."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens that hold this much probability."""
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Sample only from this many of the likeliest tokens. 0 is no limit."""
    repetition_penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    """Above 1, tokens of the prompt and of the text so far become less likely."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(max_length=16)] = ()
    """End the text before the first of these strings."""
    seed: Annotated[int, Field(ge=0, lt=SEEDS)] | None = None
    """Makes sampling repeatable. Without it, every call draws afresh."""
    beams: Annotated[int, Field(ge=1, le=64)] = 1
    length_penalty: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    """A beam's log-probability is divided by its length to this power."""
    ignore_end: bool = False
    """Go on past the end-of-text token, to exactly --max-new-tokens."""
    batch_size: Annotated[int, Field(ge=1, le=MAX_ROWS)] = 16
    """How many prompts decode together."""
    voting: bool = False
    """Let a batch's majority decide each layer for all its rows, as the paper does. That skips
    more work, but a prompt's text then depends on the other prompts."""


@dataclass(frozen=True, kw_only=True)
class DraftSettings:
    """How a draft head is trained."""

    tokens: PositiveInt = 200_000
    """The most that the model writes for the head to learn from."""
    max_new_tokens: PositiveInt = 160
    """Of each text."""
    batch_size: Annotated[int, Field(ge=1, le=MAX_ROWS)] = 32
    """How many texts are written together."""
    epochs: Positive = 3
    learning_rate: Positive = 3e-3
    seed: Annotated[int, Field(ge=0, lt=SEEDS // 2)] = 0
    max_minutes: Positive | None = None
    """For writing and training together, not counting compilation."""
