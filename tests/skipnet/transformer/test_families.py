import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from runkit.errors import UserError
from skipnet.lm.api import LanguageModel
from skipnet.lm.decoding.prompts import batch_of
from skipnet.transformer.loading.checkpoint import family_of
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
        ({"pruned_heads": {"0": [1]}}, "pruned_heads would be ignored"),
        ({"hidden_act": "tanh"}, "hidden_act = 'tanh' is unsupported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor would be"),
        (
            {"model_type": "qwen2", "architectures": None, "layer_types": ["full_attention"]},
            "layer_types does not name every layer",
        ),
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


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt2", {"n_special": 0, "predict_special_tokens": True}),
        ("gpt2", {"pruned_heads": {}, "torchscript": False, "num_labels": 1, "is_decoder": False}),
        ("opt", {"output_projection": True, "prefix": "</s>", "num_beams": 4}),
        ("falcon 40b", {"apply_residual_connection_post_layernorm": False, "ff_factor": 4}),
        ("llama", {"max_sequence_length": 2048, "architectures": ["LLaMAForCausalLM"]}),
        ("llama", {"unsloth_fixed": True, "repetition_penalty": 1.1}),
    ],
)
def test_the_harmless_keys_of_published_configs_change_nothing(name, keys, tmp_path):
    transformers.AutoConfig.for_model(name.split()[0], **SETTINGS[name]).save_pretrained(tmp_path)
    expected, path = family_of(tmp_path).architecture, tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    assert family_of(tmp_path).architecture == expected


def published(kind, width, mlp_width, layers, heads, kv_heads, window, vocabulary, **others):
    """The keys that transformers 4 wrote for every descendant of Llama."""
    return {
        "architectures": [f"{kind.capitalize()}ForCausalLM"],
        "attention_dropout": 0.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "hidden_act": "silu",
        "hidden_size": width,
        "initializer_range": 0.02,
        "intermediate_size": mlp_width,
        "max_position_embeddings": window,
        "model_type": kind,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "tie_word_embeddings": kind != "mistral",
        "torch_dtype": "bfloat16",
        "transformers_version": "4.43.1",
        "use_cache": True,
        "vocab_size": vocabulary,
    } | others


MISTRAL_7B = published("mistral", 4096, 14336, 32, 32, 8, 32768, 32000)
QWEN2_5 = published("qwen2", 896, 4864, 24, 14, 2, 32768, 151936, max_window_layers=21)
QWEN2_5 |= {"sliding_window": 32768, "use_sliding_window": False}
QWEN3 = published("qwen3", 1024, 3072, 28, 16, 8, 40960, 151936, max_window_layers=28)
QWEN3 |= {"attention_bias": False, "head_dim": 128, "rope_scaling": None}
QWEN3 |= {"sliding_window": None, "use_sliding_window": False}
SLIDING = {"use_sliding_window": True, "sliding_window": 512}


@pytest.mark.parametrize(
    ("config", "window", "billions"),
    [
        pytest.param(MISTRAL_7B | {"sliding_window": 4096}, 4096, 7.24, id="Mistral v0.1"),
        pytest.param(
            MISTRAL_7B | {"sliding_window": None, "vocab_size": 32768}, 32768, 7.25, id="v0.3"
        ),
        pytest.param(MISTRAL_7B, 4096, 7.24, id="the default sliding window"),
        pytest.param(QWEN2_5, 32768, 0.49, id="Qwen2.5-0.5B-Instruct"),
        pytest.param(QWEN2_5 | {"sliding_window": 512, "use_mrope": False}, 32768, 0.49, id="off"),
        pytest.param(QWEN2_5 | SLIDING, 512, 0.49, id="the last layers slide"),
        pytest.param(QWEN3, 40960, 0.6, id="Qwen3-0.6B"),
        pytest.param(QWEN3 | SLIDING, 40960, 0.6, id="no layer slides"),
        pytest.param(
            QWEN3 | SLIDING | {"layer_types": ["sliding_attention"] * 28}, 512, 0.6, id="by name"
        ),
    ],
)
def test_published_configs_are_read_and_a_sliding_window_limits_the_context(
    config, window, billions, tmp_path
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    architecture = family_of(tmp_path).architecture
    assert (architecture.window, round(architecture.parameters / 1e9, 2)) == (window, billions)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("model.safetensors.index.json", b'{"weight_map": [1]}'),
        ("generation_config.json", b'{"eos_token_id": "end"}'),
        ("chat_template.jinja", b"\xff"),
    ],
)
def test_a_damaged_file_of_a_model_is_named(folder, file, content):
    (folder / file).write_bytes(content)
    with pytest.raises(UserError, match=file):
        LanguageModel.load(folder).encode("Hi")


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
