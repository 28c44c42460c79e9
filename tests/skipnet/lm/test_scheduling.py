"""Drafts, other requests and the cache's size change when a text comes, and never the text."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from runkit.errors import UserError
from skipnet.lm.api import DraftSettings, LanguageModel, Learned, SkipDecode, train_draft_head
from skipnet.lm.decoding import scheduler
from skipnet.lm.model.draft_head import LONGEST_MATCH, look_up
from skipnet.lm.settings import DecodeSettings
from tests.skipnet.tiny import random_prompts, save_tiny

ENDS = tuple(range(0, 256, 24))


def test_the_look_up_is_what_last_followed_the_longest_repeat():
    def expected(text):
        for size in range(min(LONGEST_MATCH, len(text) - 1), 0, -1):
            for end in range(len(text) - 1, size - 1, -1):
                if text[end - size : end] == text[-size:]:
                    return text[end], size
        return 0, 0

    texts = np.random.default_rng(0).integers(0, 3, (300, 40))
    lengths = np.arange(300) % 40 + 1
    found = np.transpose(jax.jit(jax.vmap(look_up))(texts, lengths)).tolist()
    assert found == [list(expected(t[:n].tolist())) for t, n in zip(texts, lengths, strict=True)]


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.5, "seed": 1, "repetition_penalty": 1.1}]
)
@pytest.mark.parametrize("policy", [Learned(), SkipDecode(0.5)], ids=str)
def test_drafts_save_passes_and_change_nothing_else(controlled, policy, settings):
    # With so few tokens to choose from, the look-up is often right.
    model = controlled.restricted_to(["ab"]).using(policy)
    [prompt], settings = random_prompts([7]), settings | {"max_new_tokens": 70, "ignore_end": True}
    plain, drafted = (model.drafting(n).generate(prompt, **settings) for n in (0, 3))
    assert drafted.token_ids == plain.token_ids
    np.testing.assert_array_equal(drafted.skipped, plain.skipped)
    assert drafted.passes < plain.passes == 70


def test_requests_come_and_go_and_each_gets_its_own_text(tiny, monkeypatch):
    model = replace(tiny, end_tokens=ENDS).drafting(0)
    prompts = random_prompts([3, 8, 5], (1, 2)) + random_prompts([6, 4, 7], seed=1)
    settings = [
        DecodeSettings(max_new_tokens=5 + 4 * n, temperature=n % 2, seed=n) for n in range(6)
    ]
    settings[0] = DecodeSettings(max_new_tokens=75, ignore_end=True)
    alone = [model.generate(p, **vars(s)).token_ids for p, s in zip(prompts, settings, strict=True)]

    # The first request then outgrows its cache.
    monkeypatch.setattr(scheduler, "RESERVED_TOKENS", scheduler.WINDOW)
    queue, requests, occupied = model.scheduler(rows=2), [], []
    for prompt, own in zip(prompts, settings, strict=True):
        requests.append(queue.submit(prompt, own))
        queue.step(), queue.step()
    dropped = queue.submit(prompts[1], settings[0])
    while not queue.idle:
        queue.step()
        occupied.append(queue.running)
        if len(dropped.tokens) == 3:
            queue.cancel(dropped)
    assert [request.result.token_ids for request in requests] == alone
    assert (len(dropped.tokens), dropped.result, max(occupied)) == (3, None, 2)


def test_a_trained_head_is_found_and_beats_the_look_up(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNKIT_CACHE", str(tmp_path / "cache"))
    # With weak blocks, the next token follows from the last, which a head can learn in seconds.
    model = save_tiny("llama", folder := tmp_path / "model")
    for layer in model.model.layers:
        for parameter in (*layer.self_attn.o_proj.parameters(), *layer.mlp.down_proj.parameters()):
            parameter.data *= 0.01
    model.save_pretrained(folder)
    name, prompts = str(folder), random_prompts([8] * 160)
    [unseen], settings = random_prompts([8], seed=1), {"max_new_tokens": 24, "ignore_end": True}
    before = LanguageModel.load(name, "int8")
    training = DraftSettings(
        tokens=3000, max_new_tokens=24, batch_size=16, epochs=10, learning_rate=0.01
    )
    result = train_draft_head(name, prompts, settings=training)
    assert result["tokens_per_pass"] > result["lookup_tokens_per_pass"] + 0.3
    assert train_draft_head(name, prompts, settings=training) == result

    after = LanguageModel.load(name, "int8")
    assert before.drafts.head is None and after.drafts.head is not None
    plain, drafted = (
        before.drafting(0).generate(unseen, **settings),
        after.generate(unseen, **settings),
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.passes < plain.passes
    with pytest.raises(UserError, match="not a run directory"):
        before.with_draft_head(tmp_path)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU maps its weights")
def test_mapped_weights_are_the_converted_ones_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNKIT_CACHE", str(tmp_path / "cache"))
    save_tiny("llama", tmp_path)

    def weights():
        leaves = jax.tree.leaves(LanguageModel.load(tmp_path, "int8").engine.decoder)
        return np.concatenate([np.ravel(leaf) for leaf in leaves])

    converted = weights()
    [stored] = (tmp_path / "cache/weights").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr("skipnet.transformer.loading.checkpoint.load", None)
        np.testing.assert_array_equal(weights(), converted)
    stored.write_bytes(stored.read_bytes()[:999])
    np.testing.assert_array_equal(weights(), converted)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + np.float32(9).tobytes())
    assert (weights() != converted).any()
