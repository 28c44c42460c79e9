"""What a report holds. Its page says what the figures mean."""

from typing import NotRequired, TypedDict


class Point(TypedDict):
    score: float
    skip_ratio: float


class Row(Point):
    name: str
    threshold: float | None
    batch_size: int
    speed_up: float
    mask_variance: float
    seconds: float
    learned_score: NotRequired[float | None]


class Comparison(TypedDict):
    learned: Point
    other: Point
    interval: list[float]


class ShuffledLosses(TypedDict):
    own: float
    shuffled: float
    interval: list[float]


class Report(TypedDict):
    task: str
    metric: str
    examples: int
    majority_score: float | None
    precision: str
    batch_size: int
    voting: bool
    chosen: str
    subject: str
    """What `paired` calls learned: the controllers, or in a run with none, the pruned model."""
    rows: list[Row]
    over_thresholds: list[dict[str, float]]
    equal_speed: list[Row]
    paired: dict[str, Comparison]
    shuffled_losses: ShuffledLosses | None
    skip_rate_by_layer: list[float]
    reinforce: dict[str, list[list[float]]]
    page: NotRequired[str]
