from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers

from runkit.distributed.devices import data_mesh
from runkit.errors import UserError
from runkit.settings import LoopSettings
from runkit.training.step import Schedule, accumulating_step, initial_state
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.model.encoder import Encoder, encode, window_vectors
from skipnet.essays.model.padding import _probed
from skipnet.essays.model.windows import pack, windows_of
from skipnet.essays.settings import TrainSettings
from skipnet.essays.training import tuning as training
from skipnet.essays.training.tuning import Batch, squared_error, trainable
from skipnet.hub import model_folder
from skipnet.transformer.flat import Flat
from skipnet.transformer.layers.dropout import dropout
from skipnet.transformer.loading.checkpoint import family_of
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.tuning import holding
from tests.skipnet.essays.small import save_tiny

EVERY_LAYER = (0, 1, 2, 3)


def random_essays(lengths, window):
    rng = np.random.default_rng(0)
    return [windows_of(np.r_[2, rng.integers(5, 300, n), 3], window) for n in lengths]


def hidden_states(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor(tokens[None])).last_hidden_state[0].numpy()


def test_real_weights_match_transformers():
    folder = model_folder(TrainSettings.model)
    texts = ["Dear @CAPS1, \u201ccomputers\u201d are realy usefull\u2026", "I dont know."]
    tokens = Tokenizer(folder).encode_many(texts)
    assert [t.tolist() for t in tokens] == transformers.AutoTokenizer.from_pretrained(folder)(
        texts
    ).input_ids
    rows = pack([[t] for t in tokens], 32).rows
    encoder = Encoder.trained(folder, {}, "float32", data_mesh())
    [states] = jax.jit(lambda encoder: encoder.states(rows, [tuple(range(6))]))(encoder)
    reference = transformers.AutoModel.from_pretrained(folder)
    for slot, own in enumerate(tokens, 1):
        expected = hidden_states(reference, own)
        np.testing.assert_allclose(states[rows.segments == slot], expected, atol=1e-4)


def test_a_vector_is_the_mean_over_every_window_on_any_route(tmp_path):
    reference, essays = save_tiny(tmp_path), random_essays([700, 0, 158, 159, 20, 20], 160)
    encoder = Encoder.trained(tmp_path, {}, "float32", data_mesh())
    found = encode(encoder, pack(essays, 160), [EVERY_LAYER, (0, 3)], "mean", data_mesh())
    for vectors in found:
        for vector, windows in zip(vectors, essays, strict=True):
            states = np.concatenate([hidden_states(reference, window) for window in windows])
            np.testing.assert_allclose(vector, states.mean(0), atol=1e-4)
        del reference.transformer.layer[1:3]


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_steps_lower_and_tuned_weights_carry_over_to_scoring(tuning, bert_folder, monkeypatch):
    monkeypatch.setenv("RUNKIT_BACKEND", "accelerator")
    lowered = partial(jax.export.export, platforms=["tpu", "cuda"])
    settings, mesh = TrainSettings(tuning=tuning, dropout=0.2, window=48), data_mesh()
    backbone = Backbone.open(bert_folder, settings, mesh)
    network, params = trainable(backbone, 1)
    packed = pack(random_essays([46, 30], 48), 48)
    batch = Batch.of(packed, np.ones((2, 1))).take(np.array([[0, 1]])), np.zeros((1, 2), np.int32)
    step = accumulating_step(partial(squared_error, backbone), LoopSettings(), mesh)
    state = initial_state(params, LoopSettings())
    lowered(step)(network, state, batch, Schedule())

    rng = np.random.default_rng(0)
    tuned = {name: x + rng.normal(0, 0.1, x.shape).astype("f") for name, x in params.items()}
    scoring = Encoder.trained(bert_folder, tuned, "int8", mesh)
    arguments = packed.rows, (EVERY_LAYER,), "mean"
    before, during, after = (
        window_vectors(Flat.of(encoder), *arguments)
        for encoder in (
            network.encoder,
            holding(network.encoder, tuned),
            scoring,
        )
    )
    assert abs(after - during).max() < 0.1 * abs(before - during).max()
    lowered(window_vectors)(Flat.of(scoring), *arguments)
    probes = np.zeros((1, 1, 4, 64), "f"), np.zeros((1, 1, 4), "f"), np.zeros(400, bool)
    by_token = packed.rows.tokens, packed.rows.tokens > 0
    lowered(_probed)(
        (EVERY_LAYER,), Flat.of(scoring), probes, packed.rows, *by_token, packed.essays
    )


@pytest.mark.parametrize(("backend", "shape"), [("cpu", (4, 4)), ("accelerator", (1, 16))])
def test_only_a_cpu_splits_a_batch(backend, shape, bert_folder, monkeypatch):
    monkeypatch.setenv("RUNKIT_BACKEND", backend)
    monkeypatch.setattr(training, "fit", lambda task, *_: task.batch(0)[0])
    backbone = Backbone.open(bert_folder, TrainSettings(tuning="full", window=128), data_mesh())
    batch = Batch.of(pack(random_essays([126] * 20, 128), 128), np.ones((20, 1)))
    assert training.tune(backbone, batch, batch, 20, None, None).targets.shape[:2] == shape


def test_dropout_keeps_the_mean_and_draws_anew():
    drop = dropout(0.2, jax.random.key(0))
    first, second = drop(np.ones(20_001)), drop(np.ones(20_001))
    assert (np.mean(first == 0), first.mean()) == pytest.approx((0.2, 1), abs=0.015)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.04, abs=0.01)


def test_an_encoder_and_a_decoder_are_not_taken_for_each_other(bert_folder, tiny_folder):
    with pytest.raises(UserError, match="unknown architecture distilbert; use gpt2"):
        family_of(bert_folder)
    with pytest.raises(UserError, match="unknown architecture llama; use distilbert"):
        family_of(tiny_folder, causal=False)
