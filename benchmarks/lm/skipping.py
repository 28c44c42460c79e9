"""What skipping half the layers saves, with the adapters and controllers paid for.

The controllers are not trained: their biases are set so that every other layer is skipped.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from benchmarks.common import show, timed
from benchmarks.lm.inputs import SMALL, passages
from skipnet.lm.api import LanguageModel, Learned
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.prompts import Prompt, batch_of

NEW_TOKENS = 34
ROUNDS = 4


def halved(model):
    decoder = model.engine.decoder.with_fresh_controllers(bottleneck=16)
    for layer in [*decoder.layers[1:-1:2], decoder.layers[-2]]:
        layer.controller.gate_bias[...] = jnp.float32(3)
    engine = Engine(decoder, model.engine.mesh, model.engine.precision)
    return replace(model, engine=engine, policy=Learned())


def measure(models, prompts):
    """Each model's seconds for the prefill and for a step after it, alternating between them."""
    batch = batch_of(prompts)

    def prefill(model):
        return timed(lambda: model.engine.read(batch, model.policy).states.block_until_ready())

    def step(model):
        written = model.generate_many(prompts, max_new_tokens=NEW_TOKENS, ignore_end=True)
        return len(prompts) / written[0].tokens_per_second

    return (
        np.min([list(map(part, models)) for _ in range(rounds)], axis=0)
        for part, rounds in [(prefill, max(ROUNDS, 4096 // batch.tokens.size)), (step, ROUNDS)]
    )


def main(precision, lengths):
    whole = LanguageModel.load(SMALL, precision)
    models = whole, halved(whole)
    assert models[1].generate("A check", max_new_tokens=2).skip_ratio == 0.5
    for length in lengths:
        for rows in (1, 8, 16):
            prompts = [Prompt((), tuple(tokens)) for tokens in passages(rows, length)]
            prefill, step = measure(models, prompts)
            show(
                "skipping",
                precision=precision,
                rows=rows,
                prompt_tokens=length,
                prefill_ms=(1e3 * prefill).round(1).tolist(),
                prefill_speed_up=prefill[0] / prefill[1],
                step_ms=(1e3 * step).round(2).tolist(),
                decoding_speed_up=step[0] / step[1],
            )


if __name__ == "__main__":
    main("float32", [32])
    main("int8", [32, 128])
