"""Tiny random models with non-default settings, made and saved by transformers."""

import jax
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from skipnet.lm.api import LanguageModel
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.prompts import Prompt

END = 256
VOCABULARY = 260
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SIZE = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
_LLAMA = _SIZE | {"intermediate_size": 96, "max_position_embeddings": 256, "num_key_value_heads": 2}
_OPT = _SIZE | {"ffn_dim": 40, "max_position_embeddings": 200}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


SETTINGS = {
    "gpt2": {"n_embd": 48, "n_layer": 3, "n_head": 4, "n_inner": 72, "n_positions": 200}
    | {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 1e-2},
    "gpt2 unscaled": {"n_embd": 24, "n_layer": 2, "n_head": 4, "scale_attn_weights": False}
    | {"activation_function": "gelu", "tie_word_embeddings": False},
    "opt": _OPT | {"enable_bias": False, "layer_norm_elementwise_affine": False},
    "opt 350m": _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 20},
    "falcon": _SIZE | {"ffn_hidden_size": 56, "bias": True} | _rope("linear"),
    "falcon 40b": _SIZE | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon rw": _SIZE
    | {"alibi": True, "parallel_attn": False, "multi_query": False, "bias": True},
    "llama": _LLAMA
    | {"head_dim": 16, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}
    | _rope(
        "llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "llama yarn": _LLAMA
    | {"tie_word_embeddings": True, "head_dim": 16}
    | _rope("yarn", original_max_position_embeddings=64, beta_fast=4.0),
    # The parity test's text has 161 tokens, so it fills this sliding window exactly.
    "qwen2": _LLAMA
    | {"use_sliding_window": True, "sliding_window": 161, "max_window_layers": 1}
    | {"tie_word_embeddings": True},
    "qwen3": _LLAMA
    | {"head_dim": 16, "attention_bias": True, "rms_norm_eps": 1e-2}
    | _rope("linear"),
    "llama deep": _LLAMA
    | _rope("dynamic")
    | {"num_hidden_layers": 6, "hidden_size": 64, "num_attention_heads": 8}
    | {"num_key_value_heads": 4, "intermediate_size": 128},
}
# Within its sliding window this is the same architecture, so the two share compiled programs.
SETTINGS["mistral"] = SETTINGS["llama deep"] | {
    "max_position_embeddings": 999,
    "sliding_window": 256,
}


def save_tiny(name, folder, **saving):
    """Returns transformers' model. Its tokenizer has a token for each byte."""
    tokens = {
        "vocab_size": VOCABULARY,
        "bos_token_id": END,
        "eos_token_id": END,
        "pad_token_id": END,
    }
    config = transformers.AutoConfig.for_model(name.split()[0], **SETTINGS[name], **tokens)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    with torch.no_grad():
        # The usual start, with zero biases and unit norms, would hide a tensor in the wrong place.
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return model


def random_prompts(lengths, prefix=(), seed=0):
    rng = np.random.default_rng(seed)
    return [Prompt(prefix, tuple(rng.integers(0, END, n).tolist())) for n in lengths]


def with_random_controllers(model: LanguageModel):
    """Adapters that matter, and gates that differ from token to token."""
    rng = np.random.default_rng(0)
    decoder = model.engine.decoder.with_fresh_controllers(8)
    for layer in decoder.layers:
        for parameter in (layer.controller.up, layer.controller.gate, layer.controller.gate_bias):
            parameter[...] = jax.numpy.asarray(
                0.2 * rng.standard_normal(parameter.shape), "float32"
            )
    engine = Engine(decoder, model.engine.mesh, model.engine.precision)
    return LanguageModel(engine, model.tokenizer, model.end_tokens)
