"""What the commands and their Python calls return. Each is a plain dict, and can be JSON."""

from typing import Any, NotRequired, TypedDict


class Accuracy(TypedDict, total=False):
    """From 0 to 100. Where there is no val/, these keys are absent."""

    top1: float
    top5: float
    images: int


class Figures(Accuracy):
    macs: int
    parameters: int
    megabytes: float
    images_per_second: float


class Verdict(TypedDict, total=False):
    """Points of top-1 accuracy lost, and an upper bound on them. Absent with --prune."""

    judged_by: str
    judged_images: int
    loss: float
    loss_bound: float


class Head(TypedDict):
    kept: bool
    outputs: dict[str, int] | None
    """Each class's output, if the model's names did not give it."""


class Round(Figures, Verdict):
    stage: str
    seconds: NotRequired[float]


class Comparison(Figures, Verdict):
    dense: Figures
    given: Figures
    head: Head
    measured_on: str
    agreement: NotRequired[float]


class Summary(Comparison):
    """The first release wrote no `given`, `head` or `measured_on`."""

    pruned: float
    curve: list[Round]
    seconds: float
    stages: dict[str, float]
    superseded: NotRequired[dict[str, Any]]


class CompressResult(Summary):
    run: str
    onnx: str


class ReportRow(Accuracy):
    name: str
    macs: int
    top1_change_interval: list[float]
    megabytes: float
    milliseconds: float
    images_per_second: float
    memory_megabytes: float


class Report(TypedDict):
    images: int
    batch_size: int
    rows: list[ReportRow]
    curves: dict[str, list[Figures | Round]]
    replaced_heads: dict[str, dict[str, float]]
    page: NotRequired[str]
