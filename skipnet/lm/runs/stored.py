"""What a run's JSON files must hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from runkit.errors import UserError
from skipnet.lm.training.settings import StageName
from skipnet.lm.training.stages import StageResult


class Description(TypedDict):
    model: str
    model_fingerprint: str
    tasks: Annotated[list[dict[str, Any]], Field(min_length=1)]
    settings: Annotated[dict[str, Any], Field(min_length=1)]


class Candidate(TypedDict):
    """A stage's model at one threshold, as measured on the held-out examples."""

    stage: StageName
    threshold: float | None
    scores: dict[str, float]
    intervals: NotRequired[dict[str, list[float]]]
    """For each task, the 95% interval of the score less the dense model's."""
    skip_ratio: float
    mask_variance: NotRequired[float]
    seconds: float
    speed_up: float


class Summary(TypedDict):
    stages: dict[StageName, StageResult]
    choice: dict[str, Any]
    measured_with: NotRequired[dict[str, Any]]
    candidates: Annotated[list[Candidate], Field(min_length=1)]
    chosen: Candidate


class TrainResult(Summary):
    """Until the dense stage has finished, it has only `run`, `stages` and `choice`."""

    run: str
    draft: NotRequired[Mapping[str, Any]]
    """The result of training the draft head."""


class ShortlistFile(TypedDict):
    tokens: Annotated[list[NonNegativeInt], Field(min_length=1)]


def check_stored(kind: type, value: Any, path: Path, fix: str) -> None:
    """Raises a `UserError` that names `path`, unless `value` has the form of `kind`."""
    try:
        TypeAdapter(kind).validate_python(dict(value), strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise UserError(f"{path}: damaged ({where}: {problem['msg']}); {fix}") from None
