"""GPT-2's tokenizer, built from vocab.json and merges.txt as transformers builds it."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from skipnet.hub import read_json

_DEFAULT_TOKENS = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")


def gpt2_tokenizer(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    """`settings` holds tokenizer_config.json, which gives OPT its leading `</s>`."""
    settings = _DEFAULT_TOKENS | settings
    files = (str(folder / name) for name in ("vocab.json", "merges.txt"))
    tokenizer = Tokenizer(models.BPE.from_file(*files))
    spaced = settings.get("add_prefix_space", False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=spaced)
    tokenizer.decoder = decoders.ByteLevel()
    _add_tokens(tokenizer, settings, read_json(folder / "added_tokens.json"))

    start, end = (
        [_content(settings[key])] if settings.get(f"add_{key}") else []
        for key in ("bos_token", "eos_token")
    )
    ids = [(token, tokenizer.token_to_id(token)) for token in {*start, *end}]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*start, "$A", *end], special_tokens=ids
    )
    return tokenizer


def _add_tokens(tokenizer: Tokenizer, settings: dict[str, Any], older: dict[str, int]) -> None:
    """A token that the vocabulary lacks takes the next id, so those with an id go first."""
    named = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        named += settings[key] if isinstance(settings.get(key), list) else []
    special = {_content(token): token for token in named if isinstance(token, str | dict)}
    numbered: dict[int, Any] = {number: token for token, number in older.items()}
    numbered |= {int(n): token for n, token in settings.get("added_tokens_decoder", {}).items()}

    def add(token: str | dict[str, Any]) -> None:
        fields = token if isinstance(token, dict) else {}
        is_special = _content(token) in special or fields.get("special", False)
        matching = {key: fields[key] for key in _MATCHING if key in fields}
        tokenizer.add_tokens([AddedToken(_content(token), special=is_special, **matching)])

    for number, token in sorted(numbered.items()):
        add(token)
        if tokenizer.token_to_id(_content(token)) != number:
            raise ValueError(f"the added token {_content(token)} cannot have the id {number}")
    added = set(map(_content, numbered.values()))
    for content, token in special.items():
        if content not in added:
            add(token)


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
