"""The Python calls. Each returns what its command prints with `--json`."""

from runkit.errors import UserError
from runkit.settings import LoopSettings, load_recipe
from tpu_perf.autotune import autotune
from tpu_perf.data.dataset import prepare_collections
from tpu_perf.data.reading.npz import read_npz, write_npz
from tpu_perf.data.simulated.files import write_demo_collection
from tpu_perf.jobs.competition import kaggle
from tpu_perf.jobs.evaluation import evaluate
from tpu_perf.jobs.exploration import explore
from tpu_perf.jobs.scoring import Ensemble, predict
from tpu_perf.jobs.submission import submit
from tpu_perf.jobs.training.run import train
from tpu_perf.research.errors import analyse
from tpu_perf.research.graphs import graph_batches
from tpu_perf.research.modules import score_split, train_module
from tpu_perf.settings import ModelSettings, TrainSettings
from tpu_perf.tuning.active.ranker import ActiveRanker, replay
from tpu_perf.tuning.decorator import Autotuned
from tpu_perf.tuning.explanation import explain
from tpu_perf.tuning.featurising import featurize, featurize_file
from tpu_perf.tuning.measuring.collecting import Program, collect, programs_in
from tpu_perf.tuning.search import apply_layouts, search
from tpu_perf.tuning.tuned import Tuned

__all__ = [
    "ActiveRanker",
    "Autotuned",
    "Ensemble",
    "LoopSettings",
    "ModelSettings",
    "Program",
    "TrainSettings",
    "Tuned",
    "UserError",
    "analyse",
    "apply_layouts",
    "autotune",
    "collect",
    "evaluate",
    "explain",
    "explore",
    "featurize",
    "featurize_file",
    "graph_batches",
    "kaggle",
    "load_recipe",
    "predict",
    "prepare_collections",
    "programs_in",
    "read_npz",
    "replay",
    "score_split",
    "search",
    "submit",
    "train",
    "train_module",
    "write_demo_collection",
    "write_npz",
]
