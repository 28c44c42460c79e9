"""Trains with 64 MB of scratch memory, and prints the page faults of the last ten steps."""

import resource
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from runkit.distributed.devices import data_mesh
from runkit.loop import Position, Task, fit
from runkit.settings import LoopSettings
from runkit.storage.rundir import RunDirectory

faults, progress = {}, Position.progress


def counting(position, settings):
    faults.setdefault(position.step, resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    return progress(position, settings)


def loss(params, x):
    scratch = jax.lax.fori_loop(0, 2, lambda i, x: x + i, jnp.outer(x[0], x[1]))
    return params["weights"] @ scratch[0]


Position.progress = counting
batch = np.ones((4, 4096), np.float32)
task = Task("large", {"weights": batch[0]}, loss, lambda _: batch, lambda _: {}, lambda _: None)
with RunDirectory.claim(Path(sys.argv[1]), "test", {}) as run:
    fit(task, LoopSettings(steps=16, validations=1), run, data_mesh())
print(faults[15] - faults[5])
