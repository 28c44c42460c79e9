from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers

from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.model.teacher_forcing import Exploration
from skipnet.lm.training.objectives import Objectives
from skipnet.lm.training.packing import Encoded, Packer
from skipnet.lm.training.pruning.static_mask import static_mask_loss
from skipnet.lm.training.settings import TrainSettings
from skipnet.lm.training.tunable import Tunable, load_tunable
from tests.skipnet.tiny import random_prompts

LAYERS = 6
SETTINGS = TrainSettings(train_precision="float32")


def examples_of(lengths, prefix=(1, 2, 3)):
    return [Encoded(p, p.rest[::-1][:3]) for p in random_prompts(lengths, prefix)]


def test_packed_examples_do_not_see_each_other(controlled):
    model, examples = Tunable.of(controlled.engine.decoder), examples_of([5, 3, 8])

    @jax.jit
    def losses(batch):
        return Objectives(SETTINGS).outcome(model, batch, jnp.full((LAYERS, 1, 1), 0.5)).losses[0]

    together, *alone = (
        losses(Packer(part, 32, 0, answers=16).rows([0])) for part in [examples, *zip(examples)]
    )
    np.testing.assert_allclose(together[:9], np.concatenate([x[:3] for x in alone]), atol=1e-4)


@pytest.mark.parametrize("change", [{"train_precision": "int8"}, {"rematerialise": True}])
def test_cheaper_gradients_point_the_same_way(tiny, tiny_folder, change):
    def gradient(settings):
        model, batch = (
            load_tunable(tiny_folder, settings, tiny.engine.mesh),
            Packer(examples_of([9, 9]), 32, 0).rows([0]),
        )
        every, again = tuple(range(LAYERS)), settings.rematerialise
        loss = jax.grad(lambda tuned: static_mask_loss(tuned, model, batch, every, again))
        return np.concatenate([x.ravel() for x in jax.jit(loss)(model.arrays("backbone")).values()])

    found, expected = gradient(replace(SETTINGS, **change)), gradient(SETTINGS)
    assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)


def test_distillation_is_the_divergence_of_the_cut_model_from_the_whole(tiny, tiny_folder):
    [example] = examples = examples_of([9])
    model, batch = Tunable.of(tiny.engine.decoder), Packer(examples, 32, 0).rows([0])
    tokens = torch.tensor([[*example.prompt.prefix, *example.prompt.rest, *example.answer]])
    reference, answer = (
        transformers.AutoModelForCausalLM.from_pretrained(tiny_folder),
        example.answer,
    )

    def predictions():
        return reference(tokens, use_cache=False).logits[0, -1 - len(answer) : -1].log_softmax(-1)

    whole = predictions()
    del reference.model.layers[2:4]
    divergence = torch.nn.functional.kl_div(
        predictions(), whole, reduction="batchmean", log_target=True
    )
    entropy = torch.nn.functional.nll_loss(predictions(), torch.tensor(answer))
    found = jax.jit(lambda: static_mask_loss({}, model, batch, (0, 1, 4, 5), False, model, 0.75))()
    assert float(found) == pytest.approx((0.75 * divergence + 0.25 * entropy).item(), rel=1e-4)


def test_the_similarity_boost_is_in_the_probability_that_was_sampled(controlled):
    model, batch = Tunable.of(controlled.engine.decoder), Packer(examples_of([4]), 16, 0).rows([0])
    model = model.holding({name: 0 * x for name, x in model.arrays("gates").items()})

    def trace(cosine):
        exploration = Exploration(similar=(cosine, 2, 0.25))
        return (
            Objectives(SETTINGS)
            .outcome(model, batch, jnp.full((LAYERS, 1, 1), 0.6), exploration)
            .trace
        )

    always, never = map(jax.jit(trace), (-1.0, 1.0))
    assert always.probabilities[:, 0, 4].tolist() == [0, 0.5, 0.75, 0.75, 0.75, 0]
    assert always.skipped[:, 0, 4].tolist() == [False, False, True, True, True, False]
    assert never.probabilities[:, 0, 4].tolist() == [0, 0.5, 0.5, 0.5, 0.5, 0]


@pytest.mark.parametrize("stage", ["reinforce", "joint"])
def test_the_controllers_find_the_best_policy_of_a_toy_problem(tiny, stage):
    """Each of two inputs has an answer that only some masks give. Trying all 16 finds the best."""
    settings = replace(SETTINGS, layer_cost=0.02, samples=8, similarity_boost=0)
    decoder = jax.tree.map(lambda x: x, tiny.engine.decoder).with_fresh_controllers(4)
    # Weak layers keep the loss near to quadratic in the mask, and free of local optima.
    for layer in decoder.layers[1:-1]:
        layer.block.out.weight[...] *= 0.3
        layer.block.down.weight[...] *= 0.3
    model, objectives = Tunable.of(decoder), Objectives(settings)
    batch = Packer([Encoded(Prompt((), (token,)), (7,)) for token in (40, 90)], 2, 0).rows([0])
    outcome = jax.jit(objectives.outcome)

    masks = np.pad((np.arange(16)[:, None] >> np.arange(4)) & 1, [(0, 0), (1, 1)])
    losses = np.array(
        [outcome(model, batch, 1.0 - 2 * mask[:, None, None]).losses[0, :2] for mask in masks]
    )
    costs = losses + settings.layer_cost * (1 - masks).sum(1, keepdims=True)
    best = masks[costs.argmin(0)]
    assert (best[0] != best[1]).any()

    optimiser = optax.adam(0.01)

    def update(carry, key):
        gates, moments = carry
        gradient = jax.grad(
            lambda gates: getattr(objectives, stage)(model.holding(gates), batch, key, 0.0)
        )
        change, moments = optimiser.update(gradient(gates), moments)
        return (optax.apply_updates(gates, change), moments), None

    gates = {name: 0 * x for name, x in model.arrays("gates").items()}
    (gates, _), _ = jax.lax.scan(
        update, (gates, optimiser.init(gates)), jax.random.split(jax.random.key(0), 400)
    )
    found = outcome(model.holding(gates), batch, jnp.full((LAYERS, 1, 1), 0.5)).trace.skipped
    if stage == "reinforce":
        np.testing.assert_array_equal(found[:, 0].T, best)
    # Stage 4's pathwise gradient is only exact for a quadratic loss.
    regret = costs[2 ** np.arange(4) @ found[1:-1, 0], [0, 1]] - costs.min(0)
    assert regret.sum() < 0.25 * (costs.mean(0) - costs.min(0)).sum()
