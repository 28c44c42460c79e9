"""What the calls return, and their commands print with `--json`.

`simulated` says whether made-up data went into a result. docs/tpu_perf/reference.md has the rest.
"""

from typing import NotRequired, TypedDict


class Metrics(TypedDict, total=False):
    """Of one graph, or a mean over graphs. A metric is None where all runtimes tie."""

    kendall_tau: float | None
    opa: float | None
    top1_error: float
    top5_error: float
    kaggle_score: float | None
    distinct_tau: float | None
    graph_only_tau: float | None
    graph_only_distinct_tau: float | None
    runtime_error: float


class GraphMetrics(Metrics):
    collection: str
    name: str
    configs: int
    file: NotRequired[str]


class Report(Metrics):
    collections: dict[str, Metrics]
    graphs: list[GraphMetrics]


class Evaluation(Report):
    split: str
    simulated: bool


class Training(Metrics, total=False):
    """Cross-validation gives `folds` in place of the keys after it."""

    run: str
    simulated: bool
    collections: dict[str, Metrics]
    folds: list["Training"]
    graphs: list[GraphMetrics]
    steps: int
    seconds: float
    input_wait_fraction: float
    best_step: int
    trust: float
    epochs: float
    buckets: int


class Prediction(TypedDict):
    scores: list[float]
    ranking: list[int]
    used_frequency: bool
    simulated: bool
    runtime_seconds: NotRequired[list[float]]


class Submission(TypedDict):
    out: str
    rows: int
    scored_by: dict[str, list[str]]
    missing_collections: dict[str, str]
    missing_ids: list[str]
    simulated: bool
    collections: NotRequired[dict[str, Metrics]]


class Counts(TypedDict):
    collections: dict[str, dict[str, int | str]]
    simulated: bool


class GroupDescription(TypedDict):
    name: str
    nodes: list[int]
    shape: list[int]
    layouts: str


class GroupError(GroupDescription):
    share: float
    bias: float


class Analysis(Metrics):
    name: str
    groups: list[GroupError]
    unexplained: float
    simulated: bool
    picture: str | None
