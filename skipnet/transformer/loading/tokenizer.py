"""A model's tokenizer and chat template."""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers.decoders import DecodeStream

from runkit.errors import UserError
from runkit.storage.files import read_text
from skipnet.hub import has_only_gpt2_vocabulary, read_json
from skipnet.transformer.loading.byte_level_bpe import gpt2_tokenizer
from skipnet.transformer.loading.chat import ChatTemplate, Message, checked_messages, map_strings

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_BREAK = "\ufdd0"  # A Unicode noncharacter, reserved for a program's own use.
_TEXTS_AT_ONCE = 1024


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._settings = read_json(folder / "special_tokens_map.json")
        self._settings |= read_json(folder / "tokenizer_config.json")
        self._tokenizer = _read_tokenizer(folder, self._settings)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder().values()
        self._controls = {token.content for token in added if token.special}
        controls = map(re.escape, sorted(self._controls))
        self._control_start = re.compile(f"(?={'|'.join(controls) or '(?!)'})(.)")

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds what the model expects round a bare text, such as a start token."""
        first, *others = _valid(text).split(_BREAK)
        tokens = self._tokenizer.encode(first, add_special_tokens=framed).ids
        for piece in others:
            tokens += self._tokenizer.encode(piece, add_special_tokens=False).ids
        return tokens

    def encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Bare texts, framed, on every core. A control token in one stays plain text."""
        broken = (self._control_start.sub(r"\1 ", _valid(text)) for text in texts)
        tokens = []
        while chunk := list(itertools.islice(broken, _TEXTS_AT_ONCE)):
            encodings = self._tokenizer.encode_batch_fast(chunk)
            tokens += [np.array(encoding.ids, np.int32) for encoding in encodings]
        return tokens

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        ids = self._tokenizer.get_vocab()
        return sorted(ids, key=ids.__getitem__)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def chat(self, messages: Sequence[Message]) -> str:
        """The text up to the assistant's turn. A control token in a message stays plain text."""
        if self._template is None:
            raise UserError(f"{self._folder}: has no chat template; give the prompt as plain text")
        broken = functools.partial(self._control_start.sub, rf"\1{_BREAK}")
        return self._template.render(map_strings(broken, checked_messages(messages)))

    @functools.cached_property
    def _template(self) -> ChatTemplate | None:
        path = self._folder / "chat_template.jinja"
        source = read_text(path) if path.exists() else self._settings.get("chat_template")
        if isinstance(source, list):
            source = next((e["template"] for e in source if e["name"] == "default"), None)
        tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        return None if source is None else ChatTemplate(source, tokens, self._folder)


class Detokenizer:
    """Gives a text in pieces as its tokens come. A split character waits for its end."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._owner, self._stream = tokenizer, DecodeStream(skip_special_tokens=True)
        self._tokens: list[int] = []
        self._decoded, self._length = 0, 0

    def push(self, token: int) -> str:
        self._tokens.append(token)
        # Byte fallback decodes a run of bytes as one, and a bad byte spoils those before it.
        # So a run waits for the token that ends it, which one that is left out does not.
        name = (library := self._owner._tokenizer).id_to_token(token)
        if name is None or name in self._owner._controls or _BYTE_TOKEN.fullmatch(name):
            return ""
        piece = self._stream.step(library, self._tokens[self._decoded :]) or ""
        self._decoded, self._length = len(self._tokens), self._length + len(piece)
        return piece

    def rest(self) -> str:
        """What completes the pieces to the `decode` of all the tokens."""
        return self._owner.decode(self._tokens)[self._length :]


def _read_tokenizer(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    path, from_parts = folder / "tokenizer.json", has_only_gpt2_vocabulary(folder)
    try:
        if from_parts:
            return gpt2_tokenizer(folder, settings)
        return tokenizers.Tokenizer.from_file(str(path))
    except UserError:
        raise
    except Exception as error:  # The library raises nothing more specific.
        cause = f"cannot be built from vocab.json and merges.txt ({error})" if from_parts else error
        raise UserError(
            f"{path}: {cause}; write it with transformers' AutoTokenizer.save_pretrained"
        ) from None


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise UserError("the text is not valid UTF-8; save it as UTF-8") from None
    return text
