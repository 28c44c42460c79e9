"""Writes the files that jobs.toml names, at `n` times the small size."""

import shutil
import subprocess
import sys

import numpy as np

from benchmarks.common import LARGE_GRAPH, REAL_DATA, SMALL_GRAPH, TPUGRAPHS
from benchmarks.essays.inputs import fold_0
from benchmarks.lm.inputs import SMALL, TEXTS, passages
from benchmarks.unseen.programs import FILES
from skipnet.hub import model_folder
from skipnet.tables import write_csv
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.vision.api import load_model, to_onnx
from tpu_perf.api import write_demo_collection
from tpu_perf.data.collection import COLLECTIONS, slug


def spaced(items, count):
    return [items[index] for index in np.linspace(0, len(items) - 1, count, dtype=int)]


def write_inputs(folder, n):
    write_ranking_inputs(folder, n)
    write_skipnet_inputs(folder, n)


def write_ranking_inputs(folder, n):
    (folder / "recipes").mkdir(parents=True)
    write_demo_collection(folder / "demo", seed=2, graphs=(4 * n, 2 * n, 2 * n))
    for collection in COLLECTIONS:
        (folder / f"recipes/{slug(collection)}.toml").write_text(f"loop.steps = {10 * n}")
    shutil.copy(SMALL_GRAPH if n == 1 else LARGE_GRAPH, folder / "graph.npz")
    shutil.copy(FILES["unet3d" if n == 1 else "mask_rcnn"], folder / "labelled.npz")
    proto = "op_tuning_data.pb" if n == 1 else "module_tuning_data_layout.pb"
    shutil.copy(TPUGRAPHS / "pb" / proto, folder / "graph.pb")


def write_skipnet_inputs(folder, n):
    (folder / "sst2").mkdir()
    [prompt] = passages(1, 32 if n == 1 else 1000)
    (folder / "prompt.txt").write_text(Tokenizer(model_folder(SMALL)).decode(prompt))
    shutil.copy(model_folder(SMALL) / "tokenizer.json", folder)
    converting = "benchmarks.lm.llama_cpp_peer", model_folder(SMALL), folder / "lm.gguf"
    subprocess.run([sys.executable, "-m", *converting], check=True)
    for name, count in (("train.tsv", 20), ("dev.tsv", 24)):
        header, *rows = (TEXTS / "glue/SST-2" / name).read_text().splitlines(keepends=True)
        (folder / "sst2" / name).write_text("".join([header, *spaced(rows, count * n)]))

    for split in ("train", "val"):
        for image in spaced(sorted(REAL_DATA.glob(f"imagenet/{split}/*/*")), 16 * n):
            (target := folder / image.parent.relative_to(REAL_DATA)).mkdir(0o755, True, True)
            shutil.copy(image, target)

    (folder / "dense.onnx").write_bytes(to_onnx(load_model("microsoft/resnet-50")))

    _, essays, _ = fold_0()
    essays = essays.take(np.flatnonzero(essays.prompts == "6"))
    rows = list(zip(essays.texts, essays.scores[:, 0].astype(str), strict=True))
    for name, half in (("marked.csv", rows[::2]), ("new.csv", rows[1::2])):
        write_csv(folder / name, [("essay", "score"), *spaced(half, 24 * n)])
