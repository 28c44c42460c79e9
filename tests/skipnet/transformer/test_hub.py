"""Models by name, from a stand-in for the hub, and OPT's tokenizer."""

import json
import shutil

import huggingface_hub
import pytest
import tokenizers
import transformers

from runkit.errors import UserError
from skipnet.lm.api import LanguageModel, TrainSettings, train
from skipnet.transformer.loading.tokenizer import Tokenizer
from tests.skipnet.tiny import save_tiny

TEXTS = ["Hello there, the theatre's open.", "  Grüße\n\n123 😀 ", "a</s>b <pad> <s><new> <b>", ""]
END = {"content": "</s>", "lstrip": False, "rstrip": False, "normalized": True}
OPT_SETTINGS = dict.fromkeys(
    ["unk_token", "bos_token", "eos_token"], END | {"__type": "AddedToken"}
)
OPT_SETTINGS |= {"pad_token": "<pad>", "add_prefix_space": False, "add_bos_token": True}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder like OPT's own, which has no tokenizer.json."""
    save_tiny("opt", folder := tmp_path_factory.mktemp("opt"))
    for name in ("tokenizer.json", "chat_template.jinja"):
        (folder / name).unlink()
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS, 280, 1, False, ["<s>", "<pad>", "</s>", "<unk>"])
    bpe.save_model(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps(OPT_SETTINGS))
    return folder


@pytest.fixture
def opt(published, tmp_path):
    return shutil.copytree(published, tmp_path / "opt")


@pytest.fixture
def cache(opt, tmp_path, monkeypatch):
    """Holds what has been downloaded from a hub on which every name leads to `opt`."""
    (folder := tmp_path / "cache").mkdir()

    def download(name, allow_patterns):
        for path in (path for pattern in allow_patterns for path in opt.glob(pattern)):
            shutil.copy(path, folder)
        return folder

    def cached(name, file):
        return str(folder / file) if (folder / file).exists() else None

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        OPT_SETTINGS,
        {},
        OPT_SETTINGS | {"add_bos_token": False, "add_eos_token": True, "add_prefix_space": True},
        OPT_SETTINGS
        | {"additional_special_tokens": ["<b>"]}
        | {"added_tokens_decoder": {"280": {"content": "<new>", "rstrip": True, "special": False}}},
    ],
)
def test_a_tokenizer_built_from_its_vocabulary_matches_transformers(opt, settings):
    (opt / "tokenizer_config.json").write_text(json.dumps(settings))
    ours, reference = Tokenizer(opt), transformers.AutoTokenizer.from_pretrained(opt)
    for text in TEXTS:
        assert ours.encode(text) == reference.encode(text, add_special_tokens=False)
        assert (tokens := ours.encode(text, framed=True)) == reference.encode(text)
        assert ours.decode(tokens) == reference.decode(tokens, skip_special_tokens=True)


def test_opt_loads_by_name_and_then_from_the_cache(opt, cache):
    assert LanguageModel.load("some/opt").encode("Hello").prefix == (2,)
    (opt / "config.json").write_text("no longer read")
    LanguageModel.load("some/opt")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", '{"model_type": "mamba"}', "unknown architecture mamba"),
        ("config.json", None, "some/opt: has no config.json"),
        ("merges.txt", None, "tokenizer.json: .*save_pretrained"),
        ("vocab.json", "[", "cannot be built from vocab.json"),
        ("added_tokens.json", '{"<new>": 999}', "cannot have the id 999"),
        ("tokenizer_config.json", '{"tokenizer_class": "Qwen2Tokenizer"}', "tokenizer.json: "),
        ("model.safetensors", None, "some/opt: has no model.safetensors.*save_pretrained"),
    ],
)
def test_an_unusable_model_is_refused_before_weights_are_downloaded(
    opt, cache, toy_data, tmp_path, file, content, message
):
    (opt / "pytorch_model.bin").write_text("a pickle")
    (opt / file).write_text(content) if content else (opt / file).unlink()
    with pytest.raises(UserError, match=message):
        LanguageModel.load("some/opt")
    settings = TrainSettings(model="some/opt", template="{text}", answer="label")
    with pytest.raises(UserError, match=message):
        train(settings, toy_data, tmp_path / "run")
    assert not [*cache.glob("*.safetensors"), *cache.glob("*.bin")]
