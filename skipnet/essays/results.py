"""What the calls return, and what a run stores. docs/essays/reference.md explains each key."""

from typing import Literal, NotRequired, TypedDict

from skipnet.settings import Precision

NEUTRAL_WORDS = {
    "gibberish": "with unfamiliar wording",
    "off prompt": "unlike other answers to the prompt",
    "copied": "close to the source text",
    "padded": "with little on the topic",
    "repeated": "with repeated passages",
    "stray punctuation": "with unusual punctuation",
    "too long": "unusually long",
}
"""How a reason for review is shown. A flag says what the scorer cannot judge, and not that the
writer did wrong."""


class Agreement(TypedDict):
    essays: int
    qwk: float
    exact: float
    adjacent: float
    pearson: float | None
    smd: float | None


class Figures(Agreement):
    qwk_interval: list[float]
    human_qwk: float | None
    length_only_qwk: float | None
    coverage: float | None


class PromptReport(Figures):
    scale: dict[str, float]
    seen_in_training: bool
    grades: list[str]
    off_scale: int
    between_raters: Agreement | None
    flagged: float
    confusion: list[list[float]]


class SubgroupReport(TypedDict):
    essays: int
    smd: float
    smd_interval: list[float]
    exact: float


class ReviewPoint(TypedDict):
    share: float
    qwk: float
    random_qwk: float


class CurvePoint(TypedDict):
    essays: int
    qwk: float


class Verdict(TypedDict):
    decision: Literal["fit to use", "use with care", "do not use"]
    findings: list[str]


class ColumnReport(Figures):
    review: list[ReviewPoint]
    pooled_qwk: float
    pooled_qwk_of_prompt_means: float
    prompts: dict[str, PromptReport]
    pooled_prompts: list[str]
    subgroups: dict[str, dict[str, SubgroupReport]]


class Setting(TypedDict):
    precision: Precision
    layers: int


class Candidate(Setting):
    skipping: bool
    qwk: NotRequired[float]
    unrounded_qwk: NotRequired[float]


class LeftOut(TypedDict):
    count: int
    first: str


class Report(ColumnReport):
    """The figures of the first score column, with those of the others under `traits`."""

    verdict: Verdict
    column: str
    traits: dict[str, ColumnReport]
    flagged: float
    review_reasons: dict[str, int]
    left_out: dict[str, LeftOut]
    setting: Setting
    validation: list[Candidate]
    seen_in_training: NotRequired[int]
    page: NotRequired[str]


class TrainReport(Report):
    """The report on essays that were held out, with the size of each part and the run's folder."""

    split: dict[str, int]
    learning_curve: NotRequired[list[CurvePoint]]
    minutes: float
    run: str


class ScoredFile(Setting):
    """How many rows were written, and how many were flagged for each reason."""

    essays: int
    review_reasons: dict[str, int]
    out: str
    verdict: Verdict | None


class Baseline(TypedDict):
    mean: float
    levels: list[float]
    words: list[float]


class ScorerRecord(TypedDict):
    format: NotRequired[int]
    columns: dict[str, object]
    prompts: list[str]
    grades: NotRequired[list[tuple[str, ...]]]
    scales: list
    baselines: list[Baseline]
    tuning: NotRequired[object]
    share_read: NotRequired[float]
    learning_curve: NotRequired[list[CurvePoint]]
    held_out_reasons: NotRequired[list[str]]
    candidates: list[Candidate]
    chosen: Candidate
