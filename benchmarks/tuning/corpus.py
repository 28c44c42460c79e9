"""The measured corpus, in three folds. Each program is in one fold's test part."""

import shutil

from tpu_perf.api import LoopSettings, TrainSettings
from tpu_perf.data.collection import SPLITS, split_folder
from tpu_perf.data.folds import held_out_programs
from tpu_perf.data.source import find_files

FOLDS = 3
LAYOUT = "layout:xla:random"


def write_fold(corpus, collection, fold, folder):
    """Returns the train, valid and test files."""
    paths = {path.stem: path for files in find_files(corpus, collection, SPLITS) for path in files}
    test = held_out_programs(paths, FOLDS, fold)
    valid = held_out_programs(paths.keys() - set(test), 4, fold)
    for name, path in paths.items():
        split = "test" if name in test else "valid" if name in valid else "train"
        (target := split_folder(folder / "npz", collection, split)).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, target)
    return find_files(folder, collection, SPLITS)


def defaults(collection, seed):
    """But for the size of a block, since no program has over 128 configs."""
    return TrainSettings(
        collection=(collection,), configs_per_graph=128, loop=LoopSettings(seed=seed)
    )
