"""The accelerator's choices give the CPU's results, and lower for TPU and CUDA."""

import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from runkit import backend
from runkit.cli.command import run_command
from runkit.errors import UserError
from skipnet.transformer.layers.attention import KeysValues, Placement, attend
from skipnet.transformer.layers.dropout import dropout
from skipnet.transformer.loading.checkpoint import family_of
from skipnet.transformer.tuning import trainable_linear
from skipnet.vision.model.graph import Node
from skipnet.vision.model.operators import convolve
from tpu_perf import train


@pytest.fixture
def both_ways(monkeypatch):
    """Calls a function under each back end's choices, and gives the accelerator's program too."""

    def run(function, *arguments):
        results = []
        for name in ("cpu", "accelerator"):
            monkeypatch.setenv("RUNKIT_BACKEND", name)
            results.append((jitted := jax.jit(partial(function)))(*arguments))
        exported = jax.export.export(jitted, platforms=["tpu", "cuda"])(*arguments)
        return *results, exported.mlir_module()

    return run


@pytest.mark.parametrize(("side", "stride"), [(1, 2), (3, 1), (3, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2)])
@pytest.mark.parametrize("inputs", [4, 2, 1])
def test_float_convolutions_are_native(both_ways, side, stride, dtype, tolerance, inputs):
    def with_gradients(x, weight):
        y, pull_back = jax.vjp(partial(convolve, node=Node("", "", stride=stride)), x, weight)
        return [part.astype(jnp.float32) for part in (y, *pull_back(jnp.cos(y / 9)))]

    rng = np.random.default_rng(0)
    arrays = (
        rng.normal(size=shape).astype(dtype) for shape in [(2, 9, 8, 4), (side, side, inputs, 4)]
    )
    on_cpu, on_accelerator, program = both_ways(with_gradients, *arrays)
    assert "stablehlo.convolution" in program and "dot_general" not in program
    for a, b in zip(on_cpu, on_accelerator, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * abs(a).max())


def test_the_int8_stem_is_an_exact_matmul(monkeypatch):
    rng = np.random.default_rng(0)
    x, weight = (
        rng.integers(-128, 128, shape, np.int8) for shape in [(2, 15, 16, 3), (7, 7, 3, 8)]
    )
    padded = np.pad(x.astype(int), [(0, 0), (3, 3), (3, 3), (0, 0)], constant_values=-5)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (7, 7), (1, 2))[:, ::2, ::2]
    monkeypatch.setenv("RUNKIT_BACKEND", "accelerator")
    stem = jax.jit(partial(convolve, node=Node("", "", stride=2), zero=-5))
    assert np.array_equal(stem(x, weight), np.einsum("nyxchw,hwco->nyxo", windows, weight))
    program = jax.export.export(stem, platforms=["tpu", "cuda"])(x, weight).mlir_module()
    assert "stablehlo.convolution" not in program


@pytest.mark.parametrize(
    ("change", "packed", "dtype"),
    [
        ({}, True, jnp.float32),
        ({}, True, jnp.bfloat16),
        ({}, False, jnp.float32),
        ({"positions": "alibi"}, False, jnp.float32),
        ({"causal": False}, True, jnp.float32),
    ],
    ids=["packed", "bfloat16", "prefix", "alibi", "encoder"],
)
def test_attention_over_a_prompt_is_jaxs(both_ways, tiny_folder, change, packed, dtype):
    a, tokens = replace(family_of(tiny_folder).architecture, **change), 150
    rng, width = np.random.default_rng(0), (a.heads + 2 * a.kv_heads) * a.head_width
    prefix = KeysValues(*rng.normal(size=(2, 1, a.kv_heads, 8, a.head_width)).astype("f"))
    segments = np.sort(rng.integers(3, size=(2, tokens))) if packed else None

    def with_gradient(x):
        placement = Placement.at(a, 5 + jnp.arange(tokens)[None], segments)
        past = None if packed else prefix
        y, pull_back = jax.vjp(lambda x: attend(a, x, placement, past, dtype=dtype)[0], x)
        return y, *pull_back(jnp.cos(y))

    projected = rng.normal(size=(2, tokens, width)).astype("f")
    with patch("jax.nn.dot_product_attention", wraps=jax.nn.dot_product_attention) as jaxs:
        on_cpu, on_accelerator, program = both_ways(with_gradient, projected)
    assert {(x.shape[:2], x.dtype) for x in (call.args[0] for call in jaxs.call_args_list)} == {
        ((2, tokens), jnp.dtype(dtype))
    }
    tolerance = 1e-5 if dtype == jnp.float32 else 2e-2
    for x, y in zip(on_cpu, on_accelerator, strict=True):
        np.testing.assert_allclose(x, y, atol=tolerance * abs(x).max())
    # An accelerator would otherwise multiply float32 in fewer bits.
    assert ("HIGHEST" in program) == (dtype == jnp.float32)


def test_attention_keeps_its_dropout(both_ways, tiny_folder):
    a = family_of(tiny_folder).architecture
    x = np.random.default_rng(0).normal(size=(1, 9, (a.heads + 2 * a.kv_heads) * a.head_width))
    placement = Placement.at(a, jnp.arange(9)[None])
    on_cpu, on_accelerator, _ = both_ways(
        lambda x: attend(a, x, placement, None, drop=dropout(0.5, jax.random.key(0)))[0], x
    )
    np.testing.assert_allclose(on_cpu, on_accelerator, atol=1e-5)


@pytest.mark.parametrize(("name", "stored"), [("cpu", "int8"), ("accelerator", "bfloat16")])
def test_lora_trains_over_the_back_ends_precision(monkeypatch, name, stored):
    monkeypatch.setenv("RUNKIT_BACKEND", name)
    make = partial(trainable_linear, "blocks.0.up", tuning="lora", precision=None, rank=2, seed=0)
    layer = jax.eval_shape(make, np.ones((4, 32), "f"), None)
    assert {x.dtype.name for x in jax.tree.leaves(layer.base) if x.ndim == 2} == {stored}
    assert layer.dtype == jnp.bfloat16


def test_an_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv("RUNKIT_BACKEND", "npu")
    with pytest.raises(UserError, match="cpu or accelerator"):
        backend.current()


def test_running_out_of_device_memory_names_the_setting_to_lower(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train"])
    with pytest.raises(SystemExit, match="2"):
        run_command(train.Flags, lambda _: jnp.ones(2**46, jnp.int8).block_until_ready(), str)
    assert "out of memory; lower --graphs-per-step" in capsys.readouterr().err.splitlines()[-1]
