from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
import torch
import transformers

from runkit.errors import UserError
from runkit.stopwatch import Stopwatch
from skipnet.lm.api import FixedLayers, LanguageModel, Learned, NoSkipping, SkipDecode, StaticCut
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.prefill import last_states
from skipnet.lm.decoding.prompts import Prompt, batch_of
from skipnet.lm.decoding.step import step
from skipnet.lm.model.teacher_forcing import Rows, stacked, teacher_forced_pass
from skipnet.transformer.policies import RUN, SKIP, threshold_table
from tests.skipnet.tiny import SETTINGS, random_prompts, save_tiny, with_random_controllers

PREFIX = (9, 8, 7)
LAYERS = 6


@dataclass
class Table:
    values: np.ndarray

    def thresholds(self, passes, layers):
        return self.values[:passes]


def forced(model, prompt, written, policy):
    """Logits and skips at the prompt's last token and at each of `written`."""
    last, length = prompt.length - 1, prompt.length + len(written)
    positions = np.arange(length)
    passes = np.maximum(positions - last, 0)
    rows = Rows(
        [*prompt.prefix, *prompt.rest, *written],
        positions,
        positions >= len(prompt.prefix),
        passes + last,
    )
    thresholds = threshold_table(policy, len(written) + 1, LAYERS)[passes].T[:, None]
    decoder = model.engine.decoder
    trace = jax.jit(teacher_forced_pass)(
        decoder.embeddings,
        stacked(decoder.layers),
        Rows(*(np.int32([x]) for x in rows)),
        thresholds,
    )
    return decoder.logits(trace.states[0, last:]), trace.skipped[:, 0, last:].T


def cached(model, prompt, written, policy):
    engine, batch = model.engine, batch_of([prompt])
    read = engine.read(batch, policy)
    states = [last_states(read.states, batch.lengths)]
    cache = engine.with_prompt(engine.empty_cache(1, 32), 0, read, 0)
    steps = zip(written, threshold_table(policy, 9, LAYERS)[1:], strict=True)
    for position, (token, thresholds) in enumerate(steps, prompt.length):
        at = np.array([[token]]), np.array([[position]])
        out = jax.jit(step)(engine.decoder, *at, cache, thresholds, np.array([True]))
        states.append(out.states[:, 0])
        cache = out.cache
    return engine.decoder.logits(np.concatenate(states))


@pytest.mark.parametrize("seed", range(8))
def test_the_forced_pass_gives_the_logits_of_cached_decoding(controlled, seed):
    rng = np.random.default_rng(seed)
    # Forced skips, forced runs and the controllers' own decisions, mixed at random.
    policy = Table(rng.choice([SKIP, RUN, 0.5], (9, LAYERS)))
    [prompt] = random_prompts([7], PREFIX * (seed % 2), seed)
    written = controlled.using(policy).generate(prompt, max_new_tokens=9, ignore_end=True)
    logits, skipped = forced(controlled, prompt, written.token_ids[:-1], policy)

    assert 0 < skipped.mean() < 4 / LAYERS
    np.testing.assert_array_equal(written.skipped, skipped)
    assert written.token_ids == logits.argmax(-1).tolist()
    np.testing.assert_allclose(
        cached(controlled, prompt, written.token_ids[:-1], policy), logits, atol=1e-4
    )


def test_a_skipped_layer_shows_the_key_and_value_of_the_layer_below(controlled):
    own = controlled.engine.read(batch_of(random_prompts([5])), FixedLayers((2, 3))).own
    for layer in (2, 3):
        np.testing.assert_array_equal(own[layer], own[1])
    assert not np.allclose(own[4], own[1])


def test_a_static_cut_is_the_model_without_those_layers(tiny, tiny_folder):
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    del reference.model.layers[2:5]
    [prompt] = random_prompts([7])
    written = tiny.using(StaticCut(0.5)).generate(prompt, max_new_tokens=9, ignore_end=True)
    logits = reference(torch.tensor([[*prompt.rest, *written.token_ids]]), use_cache=False).logits
    assert written.token_ids == logits[0, 6:-1].argmax(-1).tolist()
    assert written.skip_ratio == 0.5


def test_fresh_controllers_change_nothing(tiny):
    fresh = Engine(tiny.engine.decoder.with_fresh_controllers(8), tiny.engine.mesh)
    batch = batch_of(random_prompts([7], PREFIX))
    expected = tiny.engine.read(batch, NoSkipping()).states
    np.testing.assert_allclose(fresh.read(batch, Learned(0.3)).states, expected, atol=1e-5)


def test_a_classification_does_not_depend_on_its_batch_mates(controlled):
    model, prompts = controlled.using(Learned()), random_prompts(range(33, 41), PREFIX)
    together, alone = (model.classify(prompts, ["a", "b", "c"], batch_size=n) for n in (8, 1))
    assert len({answer.skipped.tobytes() for answer in together}) > 2
    for one, other in zip(together, alone, strict=True):
        np.testing.assert_array_equal(one.skipped, other.skipped)
        np.testing.assert_allclose(one.probabilities, other.probabilities, atol=1e-5)

    logits, _ = forced(controlled, prompts[0], [], Learned())
    expected = jax.nn.softmax(logits[0, np.array(model.label_tokens(["a", "b", "c"]))])
    np.testing.assert_allclose(together[0].probabilities, expected, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"beams": 3}, {"temperature": 0.8, "seed": 3}], ids=str)
def test_a_row_gets_the_text_that_it_gets_alone(controlled, settings):
    # Many end tokens make rows end at different times.
    model = replace(controlled, end_tokens=tuple(range(0, 256, 6))).using(Learned())
    prompts, settings = random_prompts([8, 6, 7, 5]), settings | {"max_new_tokens": 9}
    together = model.generate_many(prompts, **settings)
    for prompt, batched in zip(prompts, together, strict=True):
        alone = model.generate(prompt, **settings)
        assert batched.token_ids == alone.token_ids
        assert not batched.outvoted
        np.testing.assert_array_equal(batched.skipped, alone.skipped)
    assert len({g.skipped[1:2].tobytes() for g in together}) > 1


def test_int8_gives_a_row_its_own_text_whatever_the_padding_and_the_drafts(tmp_path, monkeypatch):
    # As wide as the smallest real models, since XLA picks its kernels by size.
    wide = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    monkeypatch.setitem(SETTINGS, "llama", SETTINGS["llama"] | wide)
    save_tiny("llama", tmp_path)
    model = with_random_controllers(LanguageModel.load(tmp_path, "int8"))
    # Hot sampling turns the least change of the logits into another token.
    settings = {"max_new_tokens": 100, "ignore_end": True, "temperature": 5, "seed": 0}
    prompts = random_prompts([8] * 7 + [29])
    together = model.generate_many(prompts, **settings)
    # Alone, a prompt's passes check drafts too.
    for prompt, batched in zip(prompts[:-1], together, strict=False):
        assert batched.token_ids == model.generate(prompt, **settings).token_ids


def test_each_beam_follows_its_own_decisions(controlled):
    [prompt] = random_prompts([7])
    model = controlled.using(Learned())
    written = model.generate(prompt, max_new_tokens=9, beams=3, ignore_end=True)
    _, skipped = forced(controlled, prompt, written.token_ids[:-1], Learned())
    np.testing.assert_array_equal(written.skipped, skipped)


@pytest.mark.parametrize("policy", [Learned(), SkipDecode(0.5), StaticCut(0.5)], ids=str)
def test_perplexity_follows_the_decisions_of_decoding(controlled, policy):
    text = "Two windows of text"
    tokens, losses = controlled.tokenizer.encode(text), []
    for first, *rest in (tokens[:10], tokens[9:]):
        logits = cached(controlled, Prompt((), (first,)), rest[:-1], policy)
        losses += list(-jax.nn.log_softmax(logits)[np.arange(9), np.array(rest)])
    model = controlled.using(policy)
    assert model.perplexity(text, context=9) == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


def test_lossless_perplexity_is_the_verifiers(tiny):
    lossless = tiny.using(StaticCut(0.5)).verified_by(tiny)
    assert lossless.perplexity("Some text") == tiny.perplexity("Some text")


def test_in_voting_a_majority_of_the_live_rows_decides(controlled):
    engine, batch = controlled.engine, batch_of(random_prompts([5] * 5))
    cache, read = engine.empty_cache(5, 32), engine.read(batch, NoSkipping())
    for row in range(5):
        cache = engine.with_prompt(cache, row, read, row)
    thresholds = np.float32([RUN, 0.5, RUN, RUN, RUN, RUN])

    def skips(*live):
        tokens, mask = np.arange(5)[:, None], np.isin(np.arange(5), live)
        out = jax.jit(step)(
            engine.decoder, tokens, np.full((5, 1), 5), cache, thresholds, mask, True
        )
        [decision] = set(out.skipped[mask, 0, 1].tolist())
        return decision

    votes = [skips(row) for row in range(5)]
    assert 0 < sum(votes) < 5
    for live in [(0, 1), (1, 2), (0, 1, 2), (1, 3, 4), (0, 2, 3, 4), (0, 1, 2, 3, 4)]:
        assert skips(*live) == (np.mean([votes[row] for row in live]) > 0.5)


def test_voting_is_reported_where_it_changes_the_text(controlled):
    prompts = random_prompts([5, 6, 7, 8])
    batched, alone = (
        controlled.using(Learned()).generate_many(
            prompts, max_new_tokens=9, batch_size=size, voting=True
        )
        for size in (4, 1)
    )
    changed = [a for a, b in zip(batched, alone, strict=True) if a.token_ids != b.token_ids]
    assert changed
    assert all(generation.outvoted for generation in changed)
    agreed = controlled.using(StaticCut(0.5)).generate_many(prompts, max_new_tokens=9, voting=True)
    assert not any(generation.outvoted for generation in agreed)


def test_a_new_policy_or_sampling_setting_compiles_nothing(controlled):
    [prompt] = random_prompts([7])
    most = controlled.using(Learned(0.1)).generate(prompt, max_new_tokens=9)
    with Stopwatch() as watch:
        least = controlled.using(Learned(0.9)).generate(prompt, max_new_tokens=9)
        controlled.using(SkipDecode(0.5)).generate(
            prompt, max_new_tokens=12, temperature=1, top_p=0.5, voting=True
        )
    assert watch.compile_seconds == 0
    assert least.skip_ratio < most.skip_ratio
    with Stopwatch() as watch:
        jax.jit(lambda x: x + 1)(1)
    assert watch.compile_seconds > 0


def test_skipdecode_reads_the_prompt_whole_and_then_skips_from_the_bottom():
    skipped = threshold_table(SkipDecode(0.5), 4, LAYERS) == SKIP
    assert [row.nonzero()[0].tolist() for row in skipped] == [[], [1], [1, 2], [1, 2, 3]]


def test_calibration_finds_the_layers_that_do_nothing(tiny):
    decoder = jax.tree.map(lambda x: x, tiny.engine.decoder)
    for index in (1, 4):
        block = decoder.layers[index].block
        block.out.weight[...] *= 0.01
        block.down.weight[...] *= 0.01
    model = type(tiny)(Engine(decoder, tiny.engine.mesh), tiny.tokenizer, tiny.end_tokens)
    assert model.least_useful_layers("Any text at all will do.", 1 / 3) == FixedLayers((1, 4))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Learned(), "no trained controllers"),
        (Learned(2), "not a probability"),
        (StaticCut(0.9), "first and last always run"),
        (FixedLayers((5,)), "layer 5 cannot be skipped"),
    ],
)
def test_an_impossible_policy_is_refused(tiny, policy, message):
    with pytest.raises(UserError, match=message):
        tiny.using(policy).generate("hello")
