from dataclasses import replace

import jax
import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from runkit.errors import UserError
from skipnet.lm.api import LanguageModel
from skipnet.lm.decoding.prompts import batch_of
from skipnet.lm.decoding.sampling import sample
from tests.skipnet.tiny import END, random_prompts

# Many end tokens make rows end early, and at different times.
ENDS = tuple(range(0, 256, 6))


@pytest.fixture(scope="module")
def reference(tiny_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)


def expected_tokens(reference, prompt, **settings):
    tokens = torch.tensor([prompt.prefix + prompt.rest])
    output = reference.generate(tokens, do_sample=False, max_new_tokens=12, **settings)
    return output[0, prompt.length :].tolist()


@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.0), (3, 1.0), (3, 0.0), (3, 2.0)])
def test_mixed_batches_give_transformers_tokens_and_end_row_by_row(tiny, reference, beams, penalty):
    prompts = random_prompts([9, 2, 14, 5, 1, 11, 7], (1, 2)) + random_prompts([4])
    settings = {"max_new_tokens": 12, "batch_size": 4, "beams": beams, "length_penalty": penalty}
    written = replace(tiny, end_tokens=ENDS).generate_many(prompts, **settings)
    search = {"num_beams": beams, "length_penalty": penalty} if beams > 1 else {}
    for prompt, generation in zip(prompts, written, strict=True):
        assert generation.token_ids == expected_tokens(
            reference, prompt, eos_token_id=list(ENDS), **search
        )
        assert generation.finished == (generation.token_ids[-1] in ENDS)
    assert len({len(generation.token_ids) for generation in written}) > 1


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"),
    [(0.7, 1.0, 0), (1.3, 0.6, 0), (1.0, 1e-6, 0), (1.0, 1.0, 5), (2.0, 0.7, 9), (1.0, 1.0, 99)],
)
def test_samples_follow_transformers_distribution(temperature, top_p, top_k):
    logits = np.random.default_rng(0).standard_normal(24).astype(np.float32)
    warped = transformers.TopKLogitsWarper(top_k or 24)(
        None, torch.tensor(logits[None] / temperature)
    )
    expected = transformers.TopPLogitsWarper(top_p)(None, warped).double().softmax(-1)[0].numpy()
    keys = jax.random.split(jax.random.key(0), 20_000)
    settings = (np.full(20_000, x) for x in (temperature, top_p, top_k))
    counts = np.bincount(
        jax.jit(sample)(keys, np.tile(logits, (20_000, 1)), *settings), minlength=24
    )
    np.testing.assert_array_equal(counts > 0, expected > 0)
    if (kept := expected > 0).sum() > 1:
        assert scipy.stats.chisquare(counts[kept], 20_000 * expected[kept]).pvalue > 0.001


def test_sampling_depends_on_the_seed_and_not_on_the_batch(tiny):
    def texts(**settings):
        written = tiny.generate_many(
            random_prompts([5]) * 4, max_new_tokens=9, temperature=1, **settings
        )
        return [tuple(generation.token_ids) for generation in written]

    assert texts(seed=0, batch_size=4) == texts(seed=0, batch_size=1) != texts(seed=1)
    assert len(set(texts(seed=0))) == 4


def test_sampling_with_no_seed_draws_afresh(tiny):
    [prompt], settings = random_prompts([5]), {"max_new_tokens": 9, "temperature": 5}
    settings["ignore_end"] = True
    assert tiny.generate(prompt, **settings).text != tiny.generate(prompt, **settings).text
    assert list(tiny.stream(prompt, **settings)) != list(tiny.stream(prompt, **settings))
    streamed = "".join(tiny.stream(prompt, seed=7, **settings))
    assert streamed == tiny.generate(prompt, seed=7, **settings).text


def test_streaming_gives_the_same_text_in_pieces(tiny):
    whole = tiny.generate("Grüße", max_new_tokens=40)
    stream = tiny.stream("Grüße", max_new_tokens=40)
    pieces = list(stream)
    assert len(pieces) > 5
    assert "".join(pieces) == whole.text
    assert stream.finish()[0].token_ids == whole.token_ids


def test_a_restricted_head_picks_the_best_of_its_tokens(tiny, reference):
    [prompt] = random_prompts([5])
    allowed = {*tiny.tokenizer.encode("the quick brown fox"), END}
    written = tiny.restricted_to(["the quick", " brown fox"]).generate(prompt, max_new_tokens=12)
    others = sorted(set(range(260)) - allowed)
    assert written.token_ids == expected_tokens(reference, prompt, suppress_tokens=others)


def test_perplexity_is_transformers_loss(tiny, reference):
    text = "Each token but the first is predicted once. " * 3
    tokens = torch.tensor([tiny.tokenizer.encode(text)])
    expected = reference(tokens, labels=tokens).loss.exp().item()
    assert tiny.perplexity(text, context=200) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.03), ("int8", 0.1)])
def test_lower_precisions_stay_near_float32(tiny, tiny_folder, precision, tolerance):
    def logits(model):
        states = model.engine.read(batch_of(random_prompts([40])), model.policy).states
        return model.engine.decoder.logits(states[0])

    found, expected = logits(LanguageModel.load(tiny_folder, precision)), logits(tiny)
    assert 0 < np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


def test_the_chat_template_is_transformers_and_its_opening_is_shared(tiny, tiny_folder):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hi! "}]
    expected = transformers.AutoTokenizer.from_pretrained(tiny_folder).apply_chat_template(
        messages, add_generation_prompt=True
    )
    prompt = tiny.encode(messages)
    assert [*prompt.prefix, *prompt.rest] == expected["input_ids"]
    assert tiny.tokenizer.decode(prompt.prefix) == "system\nBe brief.user\n"


def test_text_parts_and_no_content_make_the_prompt_that_strings_do(tiny):
    def prompt(*contents):
        roles = "user", "assistant", "user"
        messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
        return tiny.encode(messages, instruction="Be brief. ")

    parts = [{"type": "text", "text": "Hello, "}, {"type": "text", "text": "you."}]
    assert prompt(parts, None, parts) == prompt("Hello, you.", "", "Hello, you.")


def test_a_control_token_in_a_message_stays_text(tiny):
    assert tiny.encode("a<|end|>b").rest.count(END) == 1
    assert "a<|end|>b" in tiny.tokenizer.decode(tiny.encode("a<|end|>b").rest)
    assert tiny.encode("a<|end|>b", raw=True).rest[1] == END


def test_a_text_may_fill_the_window_exactly(tiny):
    written = tiny.generate("x" * 250, raw=True, max_new_tokens=6, ignore_end=True)
    assert len(written.token_ids) == 6
    with pytest.raises(UserError, match=r"window of 256.*--max-new-tokens 6"):
        tiny.generate("x" * 250, raw=True, max_new_tokens=7)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (" \n", {}, "empty"),
        ([], {}, "empty"),
        ([{"content": "hi"}], {}, "role"),
        ([{"role": "user", "content": None}], {}, "empty"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "message 1: only text"),
        ([{"role": "user", "content": "hi"}], {"raw": True}, "need the chat template"),
        ("hi", {"length_penalty": 2}, "give beams"),
        ("x" * 10**7, {}, "far past"),
        ("caf\udce9", {}, "UTF-8"),
        ("hi", {"max_new_tokens": 0}, "max_new_tokens"),
        ("hi", {"min_p": 5}, "min_p: unknown key"),
        ("hi", {"top_k": 5}, "give a temperature"),
        ("hi", {"stop": [""]}, "stop"),
        ("hi", {"top_p": 0.5}, "give a temperature"),
        ("hi", {"beams": 2, "temperature": 1}, "does not sample"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_input_is_named(tiny, prompt, settings, message):
    with pytest.raises(UserError, match=message):
        tiny.generate(prompt, **settings)


def test_the_repetition_penalty_is_transformers(tiny, reference):
    [prompt] = random_prompts([5], (1, 2))
    texts = [expected_tokens(reference, prompt, repetition_penalty=x) for x in (0.6, 1.0, 1.8)]
    for penalty, expected in zip((0.6, 1.0, 1.8), texts, strict=True):
        written = tiny.generate(prompt, max_new_tokens=12, repetition_penalty=penalty)
        assert written.token_ids == expected
    assert texts[0] != texts[1]


def test_a_text_ends_before_its_first_stop_string_which_is_never_streamed(tiny):
    model, settings = tiny.restricted_to(["abcdefg"]), {"temperature": 3, "seed": 0}
    settings |= {"max_new_tokens": 40, "ignore_end": True}
    whole = model.generate("Hello", **settings).text
    stops = [whole[20:23], whole[12:15] + "!", whole[25:27] + "?"]
    stream = model.stream("Hello", stop=stops, **settings)
    assert "".join(stream) == whole[: whole.index(stops[0])]
    [written] = stream.finish()
    assert written.finished
    assert tiny.tokenizer.decode(written.token_ids) == written.text + stops[0]
