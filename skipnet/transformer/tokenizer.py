"""A model's tokenizer and chat template."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
import numpy as np
import tokenizers
from tokenizers.decoders import DecodeStream

from runkit.errors import UserError
from skipnet.hub import read_json

type Message = Mapping[str, str]
_BREAK = "\ufdd0"  # A Unicode noncharacter, reserved for a program's own use.
_TEXTS_AT_ONCE = 1024


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing more specific.
            raise UserError(
                f"{folder / 'tokenizer.json'}: {error}; write it with transformers' "
                "AutoTokenizer.save_pretrained"
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._settings = read_json(folder / "special_tokens_map.json")
        self._settings |= read_json(folder / "tokenizer_config.json")
        added = self._tokenizer.get_added_tokens_decoder().values()
        controls = [re.escape(token.content) for token in added if token.special]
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

    def decode_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Pieces that join to `decode(tokens)`. A character split over tokens waits for its end."""
        stream, seen, length = DecodeStream(skip_special_tokens=True), [], 0
        for token in tokens:
            seen.append(token)
            if piece := stream.step(self._tokenizer, token):
                length += len(piece)
                yield piece
        if rest := self.decode(seen)[length:]:
            yield rest

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def chat(self, messages: Sequence[Message]) -> str:
        """The text up to the assistant's turn. A control token in a message stays plain text."""
        if self._template is None:
            raise UserError(f"{self._folder}: has no chat template; give the prompt as plain text")
        broken = [
            {**message, "content": self._control_start.sub(rf"\1{_BREAK}", message["content"])}
            for message in messages
        ]
        names = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token") and value
        }
        try:
            return _compiled(self._template).render(
                messages=broken, add_generation_prompt=True, **names
            )
        except jinja2.TemplateError as error:
            raise UserError(f"{self._folder}: the chat template says: {error}") from None

    @functools.cached_property
    def _template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").exists():
            return path.read_text(encoding="utf-8")
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}.get("default")
        return template


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise UserError("the text is not valid UTF-8; save it as UTF-8") from None
    return text


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # A template is code from whoever published the model.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    helpers: dict[str, Any] = {
        "raise_exception": refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    return environment.from_string(template, helpers)
