"""The five real labelled programs, over their distinct configs, each at its mean runtime."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import SMALL_GRAPH, TPUGRAPHS
from tpu_perf.api import read_npz
from tpu_perf.data.graph import Graph
from tpu_perf.distinct import distinct, mean_by_id
from tpu_perf.model.grouped.groups import Groups

COLLECTION = "layout:xla:default"
FOLDER = "npz/layout/xla/default/train"
FILES = {
    "alexnet": TPUGRAPHS / "programs" / FOLDER / "alexnet_train_batch_32.npz",
    "efficientnet": TPUGRAPHS / "programs" / FOLDER / "efficientnet_b7_eval_batch_1.npz",
    "mask_rcnn": TPUGRAPHS / "programs" / FOLDER / "mask_rcnn_batch_16_bf16_img1024.npz",
    "resnet50": TPUGRAPHS / "programs" / FOLDER / "resnet50.8x8.fp16.npz",
    "unet3d": TPUGRAPHS / "official" / FOLDER / "unet3d.npz",
}
RANDOM_ALEXNET = SMALL_GRAPH


class Program(NamedTuple):
    path: Path
    graph: Graph
    groups: Groups
    rows: np.ndarray
    """A row of the file for each distinct config. The first config is row 0's."""
    configs: np.ndarray
    seconds: np.ndarray

    @classmethod
    def load(cls, path):
        graph, configs = read_npz(path)
        ids, rows = distinct(configs.values)
        seconds = mean_by_id(configs.seconds, ids)
        return cls(path, graph, Groups(graph), rows, configs.values[rows], seconds)

    @property
    def options(self):
        return self.groups.starts + self.configs[:, self.groups.leaders]


def data_folder(folder, programs):
    """A collection with these programs as its train split, and no valid split."""
    (folder / FOLDER).mkdir(parents=True, exist_ok=True)
    for program in programs:
        if not (link := folder / FOLDER / program.path.name).exists():
            link.symlink_to(program.path.resolve())
    return folder
