import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from tpu_perf.api import LoopSettings, ModelSettings, TrainSettings, train
from tpu_perf.data.collection import COLLECTIONS, npz_files, slug, split_folder

ROOT = Path(__file__).parents[1]
SMALL = ModelSettings(width=16, context_rounds=1)


def quick_train(collection, data, out, *, steps=20, model=SMALL, seed=0, **settings):
    loop = LoopSettings(steps=steps, validations=2, seed=seed)
    collections = tuple(collection.split())
    return train(
        TrainSettings(collection=collections, model=model, loop=loop, **settings), data, out
    )


def write_small_recipes(folder):
    """In place of the project's Kaggle recipes, for a command run in `folder`."""
    (folder / "configs").mkdir()
    for collection in COLLECTIONS:
        recipe = "configs_per_graph = 32\nmodel.context_rounds = 0\nloop.validations = 2"
        (folder / f"configs/{slug(collection)}.toml").write_text(recipe)


def perturbed(network):
    """Weights far enough from their start that every layer matters."""
    rng = np.random.default_rng(1)
    noisy = lambda x: (x + rng.normal(0, 0.1, x.shape)).astype(np.float32)  # noqa: E731
    return jax.tree.map(noisy, network.initial_params)


def files_of(data, collection, split):
    return npz_files(split_folder(data / "npz", collection, split))


def rewrite(source, target, **changes):
    """Copy an .npz file. A change is an array, a function of the old array, or None to drop it."""
    arrays = dict(np.load(source))
    for key, change in changes.items():
        arrays[key] = change(arrays[key]) if callable(change) else change
    target.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(target, **{key: x for key, x in arrays.items() if x is not None})
    return target


def start(module, *arguments, cwd=ROOT, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def joining(processes):
    """The flags of each process of a run on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", processes
    return [(*flags, "--process-id", index) for index in range(processes)]


def command(module, *arguments, **environment):
    return finished(start(module, *arguments, **environment))


def finished(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)
