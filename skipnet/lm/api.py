"""skipnet.lm from Python."""

from skipnet.lm.language_model import LanguageModel
from skipnet.lm.picture import draw_layers
from skipnet.lm.policies import FixedLayers, Learned, NoSkipping, Policy, SkipDecode, StaticCut
from skipnet.lm.results import Classification, Generation

__all__ = [
    "Classification",
    "FixedLayers",
    "Generation",
    "LanguageModel",
    "Learned",
    "NoSkipping",
    "Policy",
    "SkipDecode",
    "StaticCut",
    "draw_layers",
]
