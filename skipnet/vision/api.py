"""skipnet.vision from Python."""

from skipnet.vision.compression.pipeline import compress, load_recipe
from skipnet.vision.inference.classifier import Classifier, Guess
from skipnet.vision.inference.evaluation import evaluate, in_jax
from skipnet.vision.inference.runs import CompressedRun, load_model
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.quantisation.export import to_onnx
from skipnet.vision.report.page import write_report
from skipnet.vision.settings import CompressSettings

__all__ = [
    "Classifier",
    "CompressSettings",
    "CompressedRun",
    "Guess",
    "Model",
    "compress",
    "evaluate",
    "in_jax",
    "load_model",
    "load_recipe",
    "to_onnx",
    "write_report",
]
