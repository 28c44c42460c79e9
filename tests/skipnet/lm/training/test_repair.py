import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import Ridge

from skipnet.lm.decoding.calibration import divergence
from skipnet.lm.training.packing import Encoded, Packer
from skipnet.lm.training.pruning.repair import RIDGE, repaired_weights
from skipnet.lm.training.pruning.static_mask import mask_of, predict_without
from skipnet.lm.training.settings import TrainSettings
from skipnet.lm.training.tunable import Tunable, load_tunable, training_linear
from tests.skipnet.tiny import random_prompts, save_tiny

RUNNING = 0, 1, 4, 5


def rows_of(count, seed):
    """One example in each row, and then padding."""
    examples = [Encoded(prompt, (9,)) for prompt in random_prompts([28] * count, seed=seed)]
    return examples, Packer(examples, 32, 0).first_rows(np.inf)


def test_the_first_repair_is_a_ridge_regression_on_transformers_states(tiny, tiny_folder):
    examples, rows = rows_of(12, seed=0)
    reference, inputs = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder), []
    down = reference.model.layers[1].mlp.down_proj
    down.register_forward_pre_hook(lambda _, given: inputs.append(given[0].flatten(0, 1).numpy()))
    with torch.no_grad():
        tokens = torch.tensor([example.prompt.rest for example in examples])
        states = reference(tokens, output_hidden_states=True).hidden_states
    own, wanted = (states[depth].flatten(0, 1).numpy() for depth in (2, 4))
    [hidden], weights = inputs, 1 / np.square(wanted).sum(1)
    energy = weights @ np.square(hidden)
    scale = np.sqrt(energy + energy.mean())
    ridge = Ridge(RIDGE, fit_intercept=False).fit(hidden / scale, wanted - own, weights)

    found = repaired_weights(Tunable.of(tiny.engine.decoder), RUNNING, rows)
    assert list(found) == ["blocks.1.down", "blocks.4.down", "blocks.5.down"]
    expected = down.weight.detach().numpy() + ridge.coef_ / scale
    np.testing.assert_allclose(found["blocks.1.down"], expected, atol=1e-3)


@pytest.mark.parametrize(("family", "tuning"), [("llama", "lora"), ("gpt2", "full")])
def test_repairing_brings_unseen_predictions_closer(tiny, tmp_path, family, tuning):
    save_tiny(family, tmp_path)
    settings = TrainSettings(tuning=tuning)
    model = load_tunable(tmp_path, settings, tiny.engine.mesh)
    running = [layer for layer in range(model.depth) if layer != 1]
    weights = repaired_weights(model, running, rows_of(100, seed=0)[1])
    repaired = model.with_weights(weights, training_linear(settings))

    def harm(pruned):
        return sum(
            row.mean(
                divergence(
                    predict_without(model, row, mask_of((), model)),
                    predict_without(pruned, row, mask_of([1], model)),
                )
            )
            for row in rows_of(60, seed=1)[1]
        )

    assert harm(repaired) < 0.9 * harm(model)
