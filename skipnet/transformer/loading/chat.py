"""Chat messages, and a chat template that renders them as transformers does."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from runkit.errors import UserError

type Message = Mapping[str, Any]
"""A `role`, a `content` that is a string, a list of text parts or None, and any other fields."""

_SAYING = {"content", "tool_calls"}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_PROBE = "probe-of-parts"


def checked_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, Sequence) or not all(
        isinstance(m, Mapping) and isinstance(m.get("role"), str) and _SAYING & m.keys()
        for m in messages
    ):
        raise UserError("a prompt is a string, or a list of {'role': ..., 'content': ...} messages")
    for number, message in enumerate(messages, 1):
        if not _is_text(message.get("content")):
            raise UserError(
                f"message {number}: only text is supported; give its content as a string, or as "
                "a list of {'type': 'text', 'text': ...} parts"
            )
    return list(messages)


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def starting_with(opening: str, message: Message) -> Message:
    """`message`, with `opening` before its text."""
    if not opening:
        return message
    if isinstance(content := message.get("content") or "", str):
        return {**message, "content": opening + content}
    first, *others = content
    return {**message, "content": [{**first, "text": opening + first["text"]}, *others]}


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Applies to every string of a message, such as a tool call's arguments."""
    if isinstance(value, Mapping):
        return {map_strings(change, key): map_strings(change, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(change, x) for x in value]
    return change(value) if isinstance(value, str) else value


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], origin: object) -> None:
        self._source, self._special_tokens, self._origin = source, special_tokens, origin

    def render(self, messages: Sequence[Message]) -> str:
        """The text up to the assistant's turn.

        Many templates expect every content to be a string, and fail on any other or print it as
        Python would. They get each message's text as one string.
        """
        messages = [_normalised(message) for message in messages]
        lists = any(isinstance(message.get("content"), list) for message in messages)
        if (not lists or self._reads_parts) and (text := self._as_given(messages)) is not None:
            return text
        return self._rendered([{**message, "content": text_of(message)} for message in messages])

    @functools.cached_property
    def _reads_parts(self) -> bool:
        probe = {"role": "user", "content": [{"type": "text", "text": _PROBE}]}
        return _PROBE in (self._as_given([probe]) or "")

    def _as_given(self, messages: Sequence[Message]) -> str | None:
        try:
            text = self._rendered(messages)
        except UserError:
            return None
        lists = (m["content"] for m in messages if isinstance(m.get("content"), list))
        return None if any(repr(parts) in text for parts in lists) else text

    def _rendered(self, messages: Sequence[Message]) -> str:
        try:
            return _compiled(self._source).render(
                self._special_tokens,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
            )
        except Exception as error:  # A template's expressions can raise anything.
            raise UserError(f"{self._origin}: the chat template says: {error}") from None


def _normalised(given: Message) -> Message:
    """With no field that is None, and any reasoning under the names that templates read."""
    message = {key: value for key, value in given.items() if value is not None}
    found = [message[key] for key in _REASONING_FIELDS if key in message]
    return {"thinking": found[0], **message, "reasoning_content": found[0]} if found else message


def _is_text(content: Any) -> bool:
    if not isinstance(content, list | tuple):
        return isinstance(content, str | None)
    return all(
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
        for part in content
    )


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter is for HTML: it sorts keys, and escapes `<` and all but ASCII."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # A template is code from whoever published the model.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    helpers: dict[str, Any] = {
        "raise_exception": refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return environment.from_string(source, helpers)
