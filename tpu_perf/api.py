"""The Python calls. Each returns what its command prints with `--json`."""

from runkit.errors import UserError
from runkit.settings import LoopSettings, load_recipe
from tpu_perf.data.dataset import prepare_collections
from tpu_perf.data.npz import read_npz
from tpu_perf.data.simulated.files import write_demo_collection
from tpu_perf.jobs.competition import kaggle
from tpu_perf.jobs.evaluation import evaluate
from tpu_perf.jobs.exploration import explore
from tpu_perf.jobs.scoring import Ensemble, predict
from tpu_perf.jobs.submission import submit
from tpu_perf.jobs.training import train
from tpu_perf.settings import ModelSettings, TrainSettings

__all__ = [
    "Ensemble",
    "LoopSettings",
    "ModelSettings",
    "TrainSettings",
    "UserError",
    "evaluate",
    "explore",
    "kaggle",
    "load_recipe",
    "predict",
    "prepare_collections",
    "read_npz",
    "submit",
    "train",
    "write_demo_collection",
]
