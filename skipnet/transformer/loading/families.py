"""Each family's config.json and tensors, in our terms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat

from runkit.errors import UserError
from skipnet.transformer.architecture import Architecture
from skipnet.transformer.config_file import ConfigFile
from skipnet.transformer.layers.block import ACTIVATIONS, gate_run
from skipnet.transformer.layers.positions import read_rotary

_Activation = Literal[tuple(ACTIVATIONS)]  # type: ignore[valid-type]
_LayerType = Literal["full_attention", "sliding_attention"]
type _Modules = dict[str, str | Stored]


class Stored(NamedTuple):
    """The checkpoint's modules that make up one of ours. `{}` stands for the block's index."""

    names: tuple[str, ...]
    convert: Callable[..., np.ndarray] = lambda _, tensor: tensor
    """From the block's index and each module's weight, or each one's bias, to ours."""
    restore: Callable[[int, np.ndarray], Sequence[np.ndarray]] = lambda _, tensor: [tensor]
    """The inverse of `convert`, for a linear layer."""

    def tensor_names(self, index: int, part: str) -> list[str]:
        """Of each module's weight or bias in that block."""
        return [f"{module.format(index)}.{part}" for module in self.names]


class Family(NamedTuple):
    architecture: Architecture
    modules: _Modules
    unused: str = r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)"
    """Matches the tensors that we compute again or have no use for."""
    pruned_config: Callable[[Sequence[int]], dict[str, Any]] = lambda kept: {
        "num_hidden_layers": len(kept)
    }
    """What changes in config.json when only these layers are kept."""

    def stored(self, role: str) -> Stored:
        module = self.modules[role]
        return Stored((module,)) if isinstance(module, str) else module


def read_family(config: ConfigFile, causal: bool) -> Family:
    kind, known = config.get("model_type", str), _DECODERS if causal else _ENCODERS
    if kind not in known:
        raise UserError(f"{config.source}: unknown architecture {kind}; use {', '.join(known)}")
    read, classes = known[kind]
    config.get("architectures", list[Literal[classes]], ())  # type: ignore[valid-type]
    family = read(config)
    config.finish()
    if family.architecture.heads % family.architecture.kv_heads:
        raise UserError(f"{config.source}: the key heads do not divide the heads; restore the file")
    return family


def _sized(config: ConfigFile, width: int, heads: int) -> Callable[..., Architecture]:
    """Unless the family says otherwise, the heads divide the width, and each has its own key."""
    return partial(
        Architecture,
        vocabulary=config.size("vocab_size"),
        width=width,
        embedding_width=width,
        heads=heads,
        kv_heads=heads,
        head_width=width // heads,
    )


def _gpt2(config: ConfigFile) -> Family:
    width, heads = config.size("n_embd"), config.size("n_head")
    config.expect("hidden_size", width)
    unscaled = not config.flag("scale_attn_weights", True)
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    architecture = _sized(config, width, heads)(
        window=config.size("n_positions"),
        layers=config.size("n_layer"),
        mlp_width=config.size("n_inner", 4 * width),
        activation=config.get("activation_function", _Activation, "gelu_new"),
        positions="learned",
        norm_epsilon=config.get("layer_norm_epsilon", PositiveFloat, 1e-5),
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied_head=config.flag("tie_word_embeddings", True),
    )

    # Folding the scale into the queries keeps every block's program the same.
    def scale(index: int) -> float:
        return (width // heads) ** (unscaled / 2) / (index + 1) ** by_depth

    def qkv(index: int, tensor: np.ndarray) -> np.ndarray:
        queries, keys, values = np.split(tensor.T.astype(np.float32), 3)
        return _interleave(heads, queries * scale(index), keys, values)

    def c_attn(index: int, tensor: np.ndarray) -> list[np.ndarray]:
        queries, keys, values = _deinterleave(heads, tensor, (1, 1, 1))
        return [np.concatenate([queries / scale(index), keys, values]).T]

    def transposed(name: str) -> Stored:
        return Stored((name,), lambda _, tensor: tensor.T, lambda _, tensor: [tensor.T])

    modules: _Modules = {
        "embedding": "wte",
        "positions": "wpe",
        "attention_norm": "h.{}.ln_1",
        "qkv": Stored(("h.{}.attn.c_attn",), qkv, c_attn),
        "out": transposed("h.{}.attn.c_proj"),
        "mlp_norm": "h.{}.ln_2",
        "up": transposed("h.{}.mlp.c_fc"),
        "down": transposed("h.{}.mlp.c_proj"),
        "norm": "ln_f",
        "head": "lm_head",
    }
    return Family(architecture, modules, pruned_config=lambda kept: {"n_layer": len(kept)})


def _opt(config: ConfigFile) -> Family:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    pre_norm, bias = config.flag("do_layer_norm_before", True), config.flag("enable_bias", True)
    config.expect("output_projection", True)
    config.expect("learned_embeddings", True)
    architecture = _sized(config, width, heads)(
        window=config.size("max_position_embeddings"),
        layers=config.size("num_hidden_layers"),
        embedding_width=config.size("word_embed_proj_dim", width),
        mlp_width=config.size("ffn_dim"),
        activation=config.get("activation_function", _Activation, "relu"),
        positions="learned",
        norm_affine=config.flag("layer_norm_elementwise_affine", True),
        wiring="pre_norm" if pre_norm else "post_norm",
        final_norm=not config.flag("_remove_final_layer_norm", False) and pre_norm,
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
        tied_head=config.flag("tie_word_embeddings", True),
    )
    block = "decoder.layers.{}."
    modules: _Modules = {
        "embedding": "decoder.embed_tokens",
        # OPT counts positions from 2.
        "positions": Stored(("decoder.embed_positions",), lambda _, table: table[2:]),
        "widen": "decoder.project_in",
        "attention_norm": block + "self_attn_layer_norm",
        "qkv": _fused(heads, *(f"{block}self_attn.{part}_proj" for part in "qkv")),
        "out": block + "self_attn.out_proj",
        "mlp_norm": block + "final_layer_norm",
        "up": block + "fc1",
        "down": block + "fc2",
        "norm": "decoder.final_layer_norm",
        "narrow": "decoder.project_out",
        "head": "lm_head",
    }
    return Family(architecture, modules)


def _falcon(config: ConfigFile) -> Family:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    window, bias = config.size("max_position_embeddings", 2048), config.flag("bias", False)
    grouped = config.flag("new_decoder_architecture", False)
    one_key = config.flag("multi_query", True) and not grouped
    kv_heads = config.size("num_kv_heads", heads)
    kv_heads = 1 if one_key else kv_heads
    config.expect("num_key_value_heads", kv_heads)
    config.expect("apply_residual_connection_post_layernorm", False)
    two_norms = config.get("num_ln_in_parallel_attn", Literal[1, 2], 1 + grouped) == 2
    if grouped or two_norms:
        config.expect("parallel_attn", True)
    parallel = config.flag("parallel_attn", True)
    rotary = read_rotary(config, width // heads, window)
    architecture = _sized(config, width, heads)(
        window=window,
        layers=config.size("num_hidden_layers"),
        kv_heads=kv_heads,
        mlp_width=config.size("ffn_hidden_size", 4 * width),
        activation=config.get("activation", _Activation, "gelu"),
        positions="alibi" if config.flag("alibi", False) else rotary,
        norm_epsilon=config.get("layer_norm_epsilon", PositiveFloat, 1e-5),
        wiring="parallel" if two_norms else "parallel_one_norm" if parallel else "pre_norm",
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
        tied_head=config.flag("tie_word_embeddings", True),
    )
    modules: _Modules = {
        "embedding": "word_embeddings",
        "attention_norm": "h.{}.ln_attn" if two_norms else "h.{}.input_layernorm",
        "qkv": "h.{}.self_attention.query_key_value",
        "out": "h.{}.self_attention.dense",
        "mlp_norm": "h.{}.ln_mlp" if two_norms else "h.{}.post_attention_layernorm",
        "up": "h.{}.mlp.dense_h_to_4h",
        "down": "h.{}.mlp.dense_4h_to_h",
        "norm": "ln_f",
        "head": "lm_head",
    }
    return Family(architecture, modules)


def _llama(config: ConfigFile) -> Family:
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    return _llama_like(config, 2048, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)


def _mistral(config: ConfigFile) -> Family:
    return _within(config.limit("sliding_window", 4096), _llama_like(config, 131_072))


def _qwen2(config: ConfigFile) -> Family:
    return _with_layer_types(config, _llama_like(config, 32_768, qkv_bias=True))


def _qwen3(config: ConfigFile) -> Family:
    bias = config.flag("attention_bias", False)
    family = _llama_like(config, 32_768, 128, qkv_bias=bias, out_bias=bias, qk_norm=True)
    return _with_layer_types(config, family)


def _with_layer_types(config: ConfigFile, family: Family) -> Family:
    """Qwen can give some layers a sliding window: by name, or all from one of them on."""
    layers, sliding = family.architecture.layers, config.limit("sliding_window", 4096)
    sliding = sliding if config.flag("use_sliding_window", False) else None
    first = config.get("max_window_layers", NonNegativeInt, 28)
    usual = [f"{'sliding' if sliding and i >= first else 'full'}_attention" for i in range(layers)]
    if len(types := config.get("layer_types", list[_LayerType], usual)) != layers:
        raise UserError(f"{config.source}: layer_types does not name every layer; restore the file")

    def pruned_config(kept: Sequence[int]) -> dict[str, Any]:
        return family.pruned_config(kept) | {
            "layer_types": [types[index] for index in kept],
            "max_window_layers": sum(index < first for index in kept),
        }

    limited = _within(sliding if "sliding_attention" in types else None, family)
    return limited._replace(pruned_config=pruned_config)


def _within(sliding_window: int | None, family: Family) -> Family:
    """We do not mask a sliding window, so a text must be short enough for it to hide nothing."""
    a = family.architecture
    return family._replace(
        architecture=replace(a, window=min(a.window, sliding_window or a.window))
    )


def _llama_like(
    config: ConfigFile, default_window: int, default_head_width: int | None = None, **options: bool
) -> Family:
    """`options` are the fields of `Architecture` in which Llama's descendants differ."""
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_width = config.size("head_dim", default_head_width or width // heads)
    window = config.size("max_position_embeddings", default_window)
    architecture = _sized(config, width, heads)(
        window=window,
        layers=config.size("num_hidden_layers"),
        kv_heads=config.size("num_key_value_heads", heads),
        head_width=head_width,
        mlp_width=config.size("intermediate_size"),
        activation=config.get("hidden_act", _Activation, "silu"),
        gated=True,
        positions=read_rotary(config, head_width, window),
        norm="rms",
        norm_epsilon=config.get("rms_norm_eps", PositiveFloat, 1e-6),
        tied_head=config.flag("tie_word_embeddings", False),
        **dict.fromkeys(["qkv_bias", "out_bias", "mlp_bias"], False) | options,
    )
    block, kv_heads = "layers.{}.", architecture.kv_heads
    runs = architecture.mlp_width // gate_run(architecture.mlp_width)
    modules: _Modules = {
        "embedding": "embed_tokens",
        "attention_norm": block + "input_layernorm",
        "qkv": _fused(
            kv_heads, *(f"{block}self_attn.{p}_proj" for p in "qkv"), first=heads // kv_heads
        ),
        "query_norm": block + "self_attn.q_norm",
        "key_norm": block + "self_attn.k_norm",
        "out": block + "self_attn.o_proj",
        "mlp_norm": block + "post_attention_layernorm",
        "up": _fused(runs, block + "mlp.gate_proj", block + "mlp.up_proj"),
        "down": block + "mlp.down_proj",
        "norm": "norm",
        "head": "lm_head",
    }
    return Family(architecture, modules)


def _distilbert(config: ConfigFile) -> Family:
    width, heads = config.size("dim"), config.size("n_heads")
    # Sinusoids are stored as a table, and the other settings concern heads that we do not load.
    for key in ("sinusoidal_pos_embds", "tie_weights_", "tie_word_embeddings"):
        config.get(key, object, None)
    architecture = _sized(config, width, heads)(
        window=config.size("max_position_embeddings"),
        layers=config.size("n_layers"),
        mlp_width=config.size("hidden_dim"),
        activation=config.get("activation", _Activation, "gelu"),
        positions="learned",
        norm_epsilon=1e-12,
        wiring="post_norm",
        causal=False,
        embedding_norm=True,
        final_norm=False,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied_head=True,
    )
    block = "layer.{}."
    modules: _Modules = {
        "embedding": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "qkv": _fused(heads, *(f"{block}attention.{part}_lin" for part in "qkv")),
        "out": block + "attention.out_lin",
        "attention_norm": block + "sa_layer_norm",
        "up": block + "ffn.lin1",
        "down": block + "ffn.lin2",
        "mlp_norm": block + "output_layer_norm",
    }
    unused = r"(vocab_(transform|layer_norm|projector)|(pre_)?classifier|qa_outputs)\.\w+"
    return Family(architecture, modules, unused)


def _fused(groups: int, *names: str, first: int = 1) -> Stored:
    """The first module has `first` times as many rows as each of the others."""
    shares = first, *(1 for _ in names[1:])
    return Stored(
        names,
        lambda _, *tensors: _interleave(groups, *tensors),
        lambda _, tensor: _deinterleave(groups, tensor, shares),
    )


def _interleave(groups: int, *tensors: np.ndarray) -> np.ndarray:
    """The first group of each tensor's rows, then the second of each, and so on."""
    rest = tensors[0].shape[1:]
    joined = np.concatenate([tensor.reshape(groups, -1, *rest) for tensor in tensors], axis=1)
    return joined.reshape(-1, *rest)


def _deinterleave(groups: int, joined: np.ndarray, shares: Sequence[int]) -> list[np.ndarray]:
    """The inverse of `_interleave`, for tensors whose rows are in these proportions."""
    rest = joined.shape[1:]
    parts = np.split(joined.reshape(groups, sum(shares), -1), np.cumsum(shares[:-1]), axis=1)
    return [part.reshape(-1, *rest) for part in parts]


type _Readers = dict[str, tuple[Callable[[ConfigFile], Family], tuple[str, ...]]]
_DECODERS: _Readers = {
    "gpt2": (_gpt2, ("GPT2LMHeadModel",)),
    "opt": (_opt, ("OPTForCausalLM",)),
    "falcon": (_falcon, ("FalconForCausalLM",)),
    "llama": (_llama, ("LlamaForCausalLM", "LLaMAForCausalLM")),
    "mistral": (_mistral, ("MistralForCausalLM",)),
    "qwen2": (_qwen2, ("Qwen2ForCausalLM",)),
    "qwen3": (_qwen3, ("Qwen3ForCausalLM",)),
}
_BERT_HEADS = "MaskedLM MultipleChoice QuestionAnswering SequenceClassification TokenClassification"
_BERT_CLASSES = "DistilBertModel", *(f"DistilBertFor{head}" for head in _BERT_HEADS.split())
_ENCODERS: _Readers = {"distilbert": (_distilbert, _BERT_CLASSES)}
