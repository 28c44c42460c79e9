"""skipnet.essays from Python."""

from skipnet.essays.agreement import qwk
from skipnet.essays.jobs import evaluate, score_file
from skipnet.essays.results import Report, ScoredFile, TrainReport
from skipnet.essays.scorer import Score, Scorer
from skipnet.essays.settings import EssayColumns, ScoredColumns, TrainSettings
from skipnet.essays.training.pipeline import load_recipe, train

__all__ = [
    "EssayColumns",
    "Report",
    "Score",
    "ScoredColumns",
    "ScoredFile",
    "Scorer",
    "TrainReport",
    "TrainSettings",
    "evaluate",
    "load_recipe",
    "qwk",
    "score_file",
    "train",
]
