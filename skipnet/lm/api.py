"""skipnet.lm from Python."""

from skipnet.lm.decoding.results import Classification, Generation
from skipnet.lm.drafts.stored import train_draft_head
from skipnet.lm.footprint import decoding_footprint
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.report.page import write_report
from skipnet.lm.report.picture import draw_layers
from skipnet.lm.runs.classification import classify_file
from skipnet.lm.runs.evaluation import evaluate
from skipnet.lm.runs.export import export
from skipnet.lm.runs.pipeline import load_recipe, train
from skipnet.lm.runs.trained import TrainedRun
from skipnet.lm.serving.server import Server, serve
from skipnet.lm.serving.settings import ServerSettings
from skipnet.lm.settings import DraftSettings
from skipnet.lm.training.footprint import training_footprint
from skipnet.lm.training.settings import ChoiceSettings, TrainSettings
from skipnet.transformer.policies import (
    FixedLayers,
    Learned,
    NoSkipping,
    Policy,
    SkipDecode,
    StaticCut,
)

__all__ = [
    "ChoiceSettings",
    "Classification",
    "DraftSettings",
    "FixedLayers",
    "Generation",
    "LanguageModel",
    "Learned",
    "NoSkipping",
    "Policy",
    "Server",
    "ServerSettings",
    "SkipDecode",
    "StaticCut",
    "TrainSettings",
    "TrainedRun",
    "classify_file",
    "decoding_footprint",
    "draw_layers",
    "evaluate",
    "export",
    "load_recipe",
    "serve",
    "train",
    "train_draft_head",
    "training_footprint",
    "write_report",
]
