"""A program that decodes and trains under each back end and mesh, and prints what it found."""

import json
import os
import sys
from pathlib import Path

import jax
import numpy as np

from runkit.settings import LoopSettings
from runkit.training.step import Schedule, compiled_step, initial_state
from skipnet.lm.api import LanguageModel, NoSkipping, SkipDecode, TrainSettings
from skipnet.lm.decoding.prompts import Prompt, batch_of
from skipnet.lm.training.packing import Encoded, Packer
from skipnet.lm.training.trainer import Frozen, stage_loss
from skipnet.lm.training.tunable import load_tunable

PROMPTS = [Prompt((1, 2), tuple(range(10 * n, 11 * n + 3))) for n in range(1, 5)]


def share(tree):
    arrays = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in arrays) / sum(x.nbytes for x in arrays)


def losses(folder, mesh):
    settings, loop = TrainSettings(train_precision="float32"), LoopSettings()
    model = load_tunable(folder, settings, mesh).placed(mesh)
    rows = Packer([Encoded(p, (7, 8)) for p in PROMPTS], 10, 0).rows(range(4))
    batch = jax.tree.map(lambda x: x[None], (rows, np.zeros(4, np.int32)))
    step = compiled_step(
        stage_loss("finetune", settings, NoSkipping(), 6), Frozen(model), loop, mesh
    )
    whole = jax.NamedSharding(mesh, jax.P())
    state = jax.tree.map(np.array, initial_state(model.arrays("backbone"), loop))
    state = jax.device_put(state, whole)
    for _ in range(3):
        state, loss = step(state, batch, Schedule(np.float32(0.1)))
        yield float(loss)


def main(folder, precision, skip, trains, back_end, data, parallel):
    os.environ.update(RUNKIT_BACKEND=back_end, RUNKIT_MODEL_PARALLEL=str(parallel))
    jax.clear_caches()
    model = LanguageModel.load(folder, precision, jax.devices()[: data * parallel])
    written = model.using(SkipDecode(skip)).generate_many(PROMPTS, max_new_tokens=16)
    engine, batch = model.engine, batch_of(PROMPTS)
    cache = engine.with_prompt(engine.empty_cache(4, 64), 0, engine.read(batch, model.policy), 0)
    return {
        "tokens": [g.token_ids for g in written],
        "weights": share(engine.decoder),
        "cache": share(cache),
        "losses": list(losses(Path(folder), engine.mesh)) if trains else [],
    }


if __name__ == "__main__":
    print(json.dumps([main(*case) for case in json.loads(sys.argv[1])]))
