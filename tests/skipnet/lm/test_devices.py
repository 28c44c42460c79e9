"""The (data, model) mesh, the footprints, and the accelerator's programs."""

import json
import os
from functools import partial
from unittest.mock import Mock

import jax
import numpy as np
import pytest
import transformers
from jax.sharding import AbstractMesh, AxisType

from runkit.errors import UserError
from runkit.settings import LoopSettings
from runkit.training.step import Schedule, accumulating_step, initial_state
from skipnet.lm.api import TrainSettings, decoding_footprint, training_footprint
from skipnet.lm.decoding.decode import DecodeBatch, decode
from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.decoding.sampling import SamplingParams
from skipnet.lm.footprint import blank_decoder
from skipnet.lm.training.packing import Encoded, Packer
from skipnet.lm.training.stages import policy_of, stages_of
from skipnet.lm.training.trainer import Frozen, stage_loss
from skipnet.lm.training.tunable import Tunable, training_linear
from skipnet.transformer import sharding
from skipnet.transformer.flat import Flat
from skipnet.transformer.layers.attention import KeysValues
from skipnet.transformer.loading.checkpoint import family_of
from skipnet.transformer.precision import linear_in
from tests.helpers import command
from tests.skipnet.tiny import save_tiny

SLICE = AbstractMesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2)


@pytest.mark.parametrize(
    ("name", "precision", "skip", "trains", "mesh"),
    [
        ("llama deep", "float32", 0.5, True, ("accelerator", 2, 2)),
        # One key head, so the cache is split by position.
        ("falcon", "float32", 0, False, ("accelerator", 1, 4)),
        ("llama", "int8", 0, False, ("cpu", 2, 2)),
    ],
)
def test_four_devices_give_the_results_of_one_cpu(name, precision, skip, trains, mesh, tmp_path):
    save_tiny(name, tmp_path)
    cases = [(str(tmp_path), precision, skip, trains, *on) for on in [("cpu", 1, 1), mesh]]
    # Unoptimised code rounds otherwise, and in int8 that changes the third token.
    flags = os.environ["XLA_FLAGS"].replace("level=0", f"level={int(precision == 'int8')}")
    program = "tests.skipnet.lm.on_four_devices", json.dumps(cases)
    done = command(*program, XLA_FLAGS=flags, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stderr
    one, four = json.loads(done.stdout)
    # In int8, the order of a sum can move a rounding, and in time that breaks a near tie.
    compared = 4 if precision == "int8" else 16
    assert [row[:compared] for row in four["tokens"]] == [row[:compared] for row in one["tokens"]]
    assert 1 / mesh[2] <= four["weights"] < 1 / mesh[2] + 0.1
    assert four["cache"] == 0.25
    np.testing.assert_allclose(four["losses"], one["losses"], rtol=1e-4)
    assert not trains or four["losses"][-1] < four["losses"][0]


def test_weights_are_split_only_as_far_as_they_need(monkeypatch):
    monkeypatch.setattr(sharding, "Mesh", lambda grid, _: grid.shape)
    devices = [Mock(memory_stats=lambda: {"bytes_limit": 16e9})] * 8
    shapes = [sharding.model_mesh(1e9 * size, devices) for size in (8, 9, 27, 500)]
    assert shapes == [(8, 1), (4, 2), (2, 4), (1, 8)]
    assert sharding.model_mesh(1e12, [Mock(memory_stats=lambda: None)] * 4) == (4, 1)
    monkeypatch.setenv("RUNKIT_MODEL_PARALLEL", "4")
    assert sharding.model_mesh(1, devices) == (2, 4)
    with pytest.raises(UserError, match=r"is 4; give one of \[1, 2, 3, 6\]"):
        sharding.model_mesh(1, devices[:6])


def test_the_footprints_of_llama_2_7b(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    assert family_of(tmp_path).architecture.parameters == pytest.approx(6.738e9, rel=1e-3)
    for precision, weights in [("bfloat16", 1.70), ("int8", 0.87)]:
        found = decoding_footprint(tmp_path, precision, devices=8, rows=8, slots=4096)
        assert found == pytest.approx((weights, 2.15), abs=0.005)
    found = training_footprint(str(tmp_path), TrainSettings(tuning="qlora"), devices=8)
    assert found == pytest.approx((0.65, 0.61), abs=0.005)


@pytest.fixture
def two_layers_of_7b(tmp_path, monkeypatch):
    """No other test has these shapes, so none shares a trace under the accelerator's choices."""
    monkeypatch.setenv("RUNKIT_BACKEND", "accelerator")
    transformers.LlamaConfig(num_hidden_layers=2).save_pretrained(tmp_path)
    return tmp_path


def on_the_slice(build):
    shapes = jax.eval_shape(build)
    return jax.tree.map(
        lambda x, on: x.update(sharding=on), shapes, sharding.module_shardings(SLICE, shapes)
    )


def lowered(function, *arguments):
    exported = jax.export.export(function, platforms=["tpu", "cuda"])(*arguments)
    assert exported.nr_devices == 8
    return exported.mlir_module()


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_decoding_lowers_for_eight_accelerators(two_layers_of_7b, precision):
    build = partial(blank_decoder, two_layers_of_7b, partial(linear_in, precision))
    flat, shape = Flat.of(on_the_slice(build)), (8, 32, 64, 128)
    split = sharding.sharding_of(SLICE, shape, sharding.CACHE_AXES)
    assert split.spec == jax.P("data", "model")
    stored, counts = jax.ShapeDtypeStruct(shape, "bfloat16", sharding=split), np.ones(8, "i")
    ones, text, features = np.ones(8, "f"), np.ones((8, 64), "i"), np.ones((8, 4096), "f")
    sampling = SamplingParams(ones, ones, counts, ones, counts, counts, counts)
    thresholds, ends = np.ones((8, 48, 2), "f"), counts[:, None]
    batch = DecodeBatch(text, counts, counts, features, thresholds, ends, counts < 0, sampling)
    cache = [KeysValues(stored, stored)] * 2
    program = lowered(decode.jitted(), flat, Flat.of(None), cache, batch, 9, 1, 3)
    assert "stablehlo.while" in program and "stablehlo.case" in program


@pytest.mark.parametrize(
    ("stage", "tuning"),
    [
        ("finetune", "full"),
        ("pruned", "lora"),
        ("adapters", "lora"),
        ("pretrain", "lora"),
        ("reinforce", "lora"),
        ("joint", "qlora"),
    ],
)
def test_training_lowers_for_eight_accelerators(two_layers_of_7b, stage, tuning):
    settings, loop = TrainSettings(tuning=tuning, rematerialise=tuning == "qlora"), LoopSettings()
    make_linear, trains = training_linear(settings), stages_of(settings)[stage].trains
    model = on_the_slice(lambda: Tunable.of(blank_decoder(two_layers_of_7b, make_linear)))
    state = jax.eval_shape(lambda model: initial_state(model.arrays(*trains), loop), model)
    rows = Packer([Encoded(Prompt((), (0,) * 16), (0,) * 16)], 32, 0).rows(range(2))
    batch = jax.tree.map(lambda x: x[None], (rows, np.zeros(2, np.int32)))
    step = accumulating_step(
        stage_loss(stage, settings, policy_of(stage, settings), 2), loop, SLICE
    )
    frozen = Frozen(model, model if stage == "pruned" else None)
    program = lowered(step, frozen, state, batch, Schedule())
    assert "xbf16>" in program and "xi8>" not in program
