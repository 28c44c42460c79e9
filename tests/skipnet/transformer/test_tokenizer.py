import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import decoders

from runkit.errors import UserError
from skipnet.transformer.loading.tokenizer import Detokenizer, Tokenizer

WORDS = ["x", "▁", "▁word", "<s>"]
PARTS = [{"type": "text", "text": "Grüße, "}, {"type": "text", "text": "<b> & 'c'"}]
CALL = {"function": {"name": "find", "arguments": {"z": "Søren <a>", "a": [1, None]}}}
CHAT = [
    {"role": "user", "content": "Grüße, <b> & 'c'"},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "Look it up."},
    {"role": "tool", "content": "found", "name": None},
]
EACH = "{% for m in messages %}BODY|{% endfor %}"
READS_PARTS = (
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endif %}"
)


def saved(folder, template=None):
    """Ours and transformers', of a tokenizer that falls back on bytes, as Llama 2's does."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    model = tokenizers.models.BPE({n: i for i, n in enumerate(names)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    reference = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", chat_template=template
    )
    reference.save_pretrained(folder)
    return Tokenizer(folder), reference


def pieces(tokenizer, tokens):
    stream = Detokenizer(tokenizer)
    return filter(None, [*map(stream.push, tokens), stream.rest()])


def test_streamed_pieces_join_to_the_text_whatever_the_bytes(tmp_path):
    tokenizer, _ = saved(tmp_path)
    assert "".join(pieces(tokenizer, [0xC3, 0xA9, 0xF0, 0x9F, 256])) == "\ufffd" * 4 + "x"
    assert list(pieces(tokenizer, [256, 0xC3, 0xA9, 258, 256])) == ["x", "é word", "x"]
    # The last is past the vocabulary, as in a model whose head is padded.
    choices = [*"é😀\n ".encode(), 0xFF, *range(256, 261)]
    for tokens in np.random.default_rng(0).choice(choices, (2000, 10)).tolist():
        assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_byte_level_pieces_join_to_the_text(tiny_folder):
    tokenizer = Tokenizer(tiny_folder)
    choices = [*tokenizer.encode("é😀 x"), 256, 259]
    for tokens in np.random.default_rng(0).choice(choices, (500, 10)).tolist():
        assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)


@pytest.mark.parametrize(
    "body",
    [
        "{% set a = 1 %}\n  {%- generation %}\n{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{{ m | tojson }}",
        "{{ m | tojson(indent=2, sort_keys=true) }}",
        "{{ m | tojson(separators=(',', ':'), ensure_ascii=true) }}",
        "{{ tools is none }} {{ documents is none }} {{ tools is defined }} {{ bos_token }}",
        "{{ m.content }} {{ 'content' in m }} {{ m.name }} {{ m.reasoning_content }}",
        "{{ strftime_now(format='%Y') | length }}{% break %}",
    ],
)
def test_a_template_renders_as_in_transformers(body, tmp_path):
    ours, reference = saved(tmp_path, EACH.replace("BODY", body))
    assert ours.chat(CHAT) == reference.apply_chat_template(CHAT, tokenize=False)


def test_a_template_that_reads_parts_gets_them(tmp_path):
    ours, reference = saved(tmp_path, EACH.replace("BODY", READS_PARTS))
    chat = [{"role": "user", "content": PARTS}, *CHAT[1:]]
    assert ours.chat(chat) == reference.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    "body",
    ["{{ '' + m.content }}", "{{ m.content | trim }}", "{{ m.content if m.content is string }}"],
)
def test_a_template_that_reads_strings_gets_strings(body, tmp_path):
    ours, _ = saved(tmp_path, EACH.replace("BODY", body))
    chat = [{"role": "user", "content": PARTS}, *CHAT[1:]]
    assert ours.chat(chat) == ours.chat(CHAT) == "Grüße, <b> & 'c'||found|"


def test_a_control_token_in_any_field_stays_text(tmp_path):
    ours, _ = saved(tmp_path, "{{ bos_token }}{{ messages | tojson }}")
    message = {"role": "user", "content": [{"type": "text", "text": "<s>"}], "name": "<s>"}
    assert ours.encode(ours.chat([message])).count(259) == 1


def test_a_template_that_fails_is_named(tmp_path):
    with pytest.raises(UserError, match="the chat template says"):
        saved(tmp_path, "{{ messages[0].role + 1 }}")[0].chat(CHAT)
