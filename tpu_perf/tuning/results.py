"""What the tuning calls return. It imports nothing heavy, so that commands can name these types."""

from typing import Any, TypedDict


class Rejection(TypedDict):
    config: dict[str, Any]
    cause: str


class Measurement(TypedDict):
    config: dict[str, Any]
    seconds: float
    interval: tuple[float, float]
    role: str
    """Whether it is the answer, the default, both or neither."""


class ProgramTimings(TypedDict):
    configs: int
    default_ms: float
    best_speed_up: float
    retest_tau: float | None


class CollectResult(TypedDict):
    out: str
    device: str
    programs: dict[str, ProgramTimings]
    reused: list[str]


class FeaturizeResult(TypedDict):
    files: dict[str, dict[str, int]]


class SearchResult(TypedDict):
    config: list[list[int]]
    nodes: list[int]
    score: float
    best_listed_score: float
    best_listed_row: int
    nodes_changed: int
    exact: bool
    simulated: bool


class Term(TypedDict):
    name: str
    nodes: list[int]
    shape: list[int]
    layouts: str
    layouts_against: str
    lines: list[str]
    change: float
    share: float


class Explanation(TypedDict):
    row: int
    against: int
    change: float
    is_runtime: bool
    measured_change: float | None
    terms: list[Term]
    simulated: bool
    picture: str | None


class ReplayResult(TypedDict):
    kendall_tau: float | None
    opa: float | None
    top1_error: float
    top5_error: float
    kaggle_score: float | None
    distinct_tau: float | None
    unmeasured_tau: float | None
    measured_rows: list[int]
    scores: list[float]
    uncertainty: list[float]
    simulated: bool
