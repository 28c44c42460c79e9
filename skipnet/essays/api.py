"""skipnet.essays from Python."""

from skipnet.essays.agreement import qwk
from skipnet.essays.jobs import evaluate, score_file
from skipnet.essays.scorer import Score, Scorer
from skipnet.essays.settings import EssayColumns, ScoredColumns, TrainSettings
from skipnet.essays.training.pipeline import load_recipe, train

__all__ = [
    "EssayColumns",
    "Score",
    "ScoredColumns",
    "Scorer",
    "TrainSettings",
    "evaluate",
    "load_recipe",
    "qwk",
    "score_file",
    "train",
]
