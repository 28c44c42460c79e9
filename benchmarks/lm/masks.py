"""Which way of skipping loses least, at equal depth and equal training?

python -m benchmarks.lm.masks RUN DATA STEPS [METHOD ...]

Every method starts from the run's `finetune` and `calibrate` stages, and sees the same batches.
Give `train` the flag `--stages calibrate` to make them.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import show
from runkit.loop import Task, fit
from runkit.settings import LoopSettings
from runkit.storage.rundir import RunDirectory
from skipnet.hub import model_folder
from skipnet.lm.api import FixedLayers, NoSkipping, StaticCut, TrainedRun
from skipnet.lm.language_model import end_tokens_of
from skipnet.lm.model.decoder import zero_keys_values
from skipnet.lm.training.corpus import Corpus, Encoder
from skipnet.lm.training.objectives import FINAL_SHARPNESS, Objectives
from skipnet.lm.training.pruning.repair import repaired_weights
from skipnet.lm.training.pruning.static_mask import static_mask_loss
from skipnet.lm.training.tunable import load_tunable, training_linear, training_mesh
from skipnet.transformer.layers.attention import SHARED, Placement
from skipnet.transformer.loading.checkpoint import family_of
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.policies import layers_in, running_layers

REPAIR_TOKENS = 4096


def static(policy, settings, tuned, model, batch, key, progress):
    """Like each method: the training loss, or with no key the held-out loss and the skip ratio."""
    running = running_layers(policy, model.depth)
    loss = static_mask_loss(tuned, model, batch, running)
    return loss if key is not None else (loss, 1 - len(running) / model.depth)


def pathwise(settings, tuned, model, batch, key, progress):
    """The `joint` stage."""
    objectives, model = Objectives(settings), model.holding(tuned)
    if key is not None:
        return objectives.joint(model, batch, key, progress)
    outcome = objectives.outcome(model, batch, jnp.full((model.depth, 1, 1), 0.5))
    return outcome.loss, outcome.skip_ratio


def straight_through(true_keys, settings, tuned, model, batch, key, progress):
    """Every token decides for itself, a prompt's too. With `true_keys`, a skipped layer still
    computes its key and value, which the skip ratio does not count."""
    model, rows = model.holding(tuned), batch.rows
    architecture, shape = model.embeddings.architecture, (model.depth, *rows.tokens.shape)
    placement = Placement.at(architecture, rows.positions, rows.segments)
    thresholds = jnp.full(shape, 0.5) if key is None else jax.random.uniform(key, shape)
    real = rows.segments > SHARED

    def through(carry, inputs):
        (x, below), (layer, threshold, may_skip) = carry, inputs
        logit = layer.skip_logit(jax.lax.stop_gradient(x)) * FINAL_SHARPNESS**progress
        chance = jax.nn.sigmoid(logit)
        skips = ((chance > threshold) + chance - jax.lax.stop_gradient(chance)) * real * may_skip
        y, own = layer.block(x, placement, stand_in=None if true_keys else (skips, below))
        return (layer.adapted(x, y + skips[..., None] * (x - y)), own), skips.mean(where=real)

    x = model.embeddings.embed(rows.tokens, rows.positions)
    start = x, zero_keys_values(architecture, *rows.tokens.shape)
    inner = np.pad(np.ones(model.depth - 2), 1)
    (states, _), ratios = jax.lax.scan(through, start, (model.layers, thresholds, inner))
    loss = batch.mean(batch.cross_entropy(model.predictions(states, batch)))
    if key is None:
        return loss, ratios.mean()
    return loss + Objectives(settings).compute_cost(model, ratios.mean())


def main(path, data, steps, *names):
    run = TrainedRun.open(path)
    settings, folder = run.settings, model_folder(run.base)
    architecture, corpus = family_of(folder).architecture, Corpus.read(settings, [Path(data)], None)
    encoder = Encoder(settings, Tokenizer(folder), end_tokens_of(folder)[0], architecture.window)
    training, mesh = encoder.packer(corpus.training), training_mesh(architecture, settings)
    held_out = encoder.packer(corpus.held_out, training).first_rows(np.inf)
    model = load_tunable(folder, settings, mesh).holding(run.tuned("calibrate")).placed(mesh)
    order = run.finished("calibrate")["least_useful_layers"]
    measured = FixedLayers(tuple(order[: layers_in(settings.skip, model.depth)]))
    methods = {
        "dense": partial(static, NoSkipping()),
        "top_layers": partial(static, StaticCut(settings.skip)),
        "measured_layers": partial(static, measured),
        "repaired_layers": partial(static, measured),
        "pathwise": pathwise,
        "straight_through": partial(straight_through, False),
        "straight_through_true_keys": partial(straight_through, True),
    }
    rows = settings.batch_tokens // training.tokens

    def batch(step):
        # From the end of the epoch, which the first fine-tuning has not seen.
        packed = training.rows((-1 - step * rows - np.arange(rows)) % training.rows_per_epoch)
        return jax.tree.map(lambda x: x[None], (packed, np.full(rows, step, np.int32)))

    def repaired():
        running, sample = running_layers(measured, model.depth), training.first_rows(REPAIR_TOKENS)
        weights = repaired_weights(model, running, sample)
        return model.with_weights(weights, training_linear(settings)).placed(mesh)

    def train(method, model):
        def loss(tuned, model, batch, progress):
            return method(settings, tuned, model, batch[0], jax.random.key(batch[1][0]), progress)

        def validate(tuned):
            found = np.mean([score(tuned, model, row, None, 1.0) for row in held_out], axis=0)
            return {"loss": float(found[0]), "skip_ratio": float(found[1])}

        score = jax.jit(partial(method, settings))
        weights = model.arrays("backbone", "adapters", "gates")
        task = Task(name, weights, loss, batch, validate, lambda _: None, model)
        loop = LoopSettings(0, int(steps), None, settings.joint_rate, 0, 0, validations=1)
        with tempfile.TemporaryDirectory() as out:
            fit(task, loop, directory := RunDirectory(Path(out), {}), mesh)
            return directory.best_record()["validation"]

    for name in names or methods:
        result = train(methods[name], repaired() if name == "repaired_layers" else model)
        show("masks", method=name, steps=int(steps), **result)


if __name__ == "__main__":
    main(*sys.argv[1:])
