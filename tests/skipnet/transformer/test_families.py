import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from runkit.errors import UserError
from skipnet.lm.api import LanguageModel
from skipnet.lm.prompts import batch_of
from tests.skipnet.tiny import SETTINGS, random_prompts, save_tiny


@pytest.mark.parametrize("name", SETTINGS)
def test_logits_and_cached_decoding_match_transformers(name, tmp_path):
    reference = save_tiny(name, tmp_path, max_shard_size="40KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    model = LanguageModel.load(tmp_path)
    # Long enough for two chunks of queries.
    [prompt] = random_prompts([150], prefix=(5, 6, 7))
    states = model.engine.read(batch_of([prompt]), model.policy).states[0, :150]
    written = model.generate(prompt, max_new_tokens=8, ignore_end=True).token_ids

    with torch.no_grad():
        expected = reference(torch.tensor([[*prompt.prefix, *prompt.rest, *written]])).logits[0]
    np.testing.assert_allclose(model.engine.decoder.logits(states), expected[3:153], atol=1e-4)
    assert written == expected[152:-1].argmax(-1).tolist()


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "unknown architecture mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures .* unsupported"),
        ({"sliding_window": 16}, "sliding_window would be ignored"),
        ({"hidden_act": "tanh"}, "hidden_act = 'tanh' is unsupported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor would be"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"num_hidden_layers": 5}, r"layers\.5\..* unmatched"),
        ({"num_hidden_layers": 7}, r"layers\.6\..* is missing"),
        ({"intermediate_size": 96}, "wrong shape"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=message):
        LanguageModel.load(folder)


def test_the_older_spelling_of_rope_scaling_is_read(folder):
    def rotary(**settings):
        config = json.loads((folder / "config.json").read_text()) | settings
        (folder / "config.json").write_text(json.dumps(config))
        return LanguageModel.load(folder).engine.architecture.positions

    new = rotary(rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 77})
    old = rotary(rope_parameters=None, rope_theta=77, rope_scaling={"type": "linear", "factor": 2})
    assert old == new
    assert old.frequencies[0] == 0.5


def test_weights_that_are_not_whole_float_safetensors_are_refused(folder):
    path = folder / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].astype(np.int8)}, path)
    with pytest.raises(UserError, match="int8, not a float"):
        LanguageModel.load(folder)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged"):
        LanguageModel.load(folder)
    path.rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickle"):
        LanguageModel.load(folder)
