"""Answers in the shape of OpenAI's responses, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from skipnet.lm.serving.answering import Ending
from skipnet.lm.serving.errors import ApiError, error_body

type Answer = AsyncIterator[str | Ending]
type Json = dict[str, Any]


async def whole_response(answers: Sequence[Answer], model: str, chat: bool) -> Json:
    """A chat completion or a completion, with a choice for each of `answers`."""
    texts: list[str] = [""] * len(answers)
    endings: dict[int, Ending] = {}
    async for index, event in _interleaved(answers):
        if isinstance(event, Ending):
            endings[index] = event
        else:
            texts[index] += event
    choices = [
        _choice(index, endings[index])
        | ({"message": {"role": "assistant", "content": text}} if chat else {"text": text})
        for index, text in enumerate(texts)
    ]
    head = _head(model, chat, "chat.completion")
    return head | {"choices": choices, "usage": _usage(list(endings.values()))}


async def streamed_response(
    answers: Sequence[Answer], model: str, chat: bool, include_usage: bool
) -> AsyncIterator[str]:
    """The same as chunks. An error that comes once they have begun is the last of them."""
    head, endings = _head(model, chat, "chat.completion.chunk"), []
    if chat:
        opening = _choice(0, None) | {"delta": {"role": "assistant", "content": ""}}
        yield _event(head | {"choices": [opening]})
    try:
        async for index, event in _interleaved(answers):
            if isinstance(event, Ending):
                endings.append(event)
                content: Json = {"delta": {}} if chat else {"text": ""}
                choice = _choice(index, event) | content
            else:
                content = {"delta": {"content": event}} if chat else {"text": event}
                choice = _choice(index, None) | content
            yield _event(head | {"choices": [choice]})
    except ApiError as error:
        yield _event(error_body(error))
        return
    if include_usage:
        yield _event(head | {"choices": [], "usage": _usage(endings)})
    yield "data: [DONE]\n\n"


async def _interleaved(answers: Sequence[Answer]) -> AsyncIterator[tuple[int, str | Ending]]:
    """Each answer's events with its index, as they come, so that the prompts share a batch."""
    pending = {asyncio.ensure_future(anext(a)): index for index, a in enumerate(answers)}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                index, event = pending.pop(task), task.result()
                yield index, event
                if not isinstance(event, Ending):
                    pending[asyncio.ensure_future(anext(answers[index]))] = index
    finally:
        for task in pending:
            task.cancel()


def _head(model: str, chat: bool, chat_object: str) -> Json:
    return {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": chat_object if chat else "text_completion",
        "created": int(time.time()),
        "model": model,
    }


def _choice(index: int, ending: Ending | None) -> Json:
    if ending is None:
        return {"index": index, "finish_reason": None, "logprobs": None}
    known = {"index": index, "finish_reason": ending.finish_reason, "logprobs": ending.logprobs}
    return {**known, **(ending.label or {})}


def _usage(endings: Sequence[Ending]) -> Json:
    read = sum(ending.prompt_tokens for ending in endings)
    written = sum(ending.completion_tokens for ending in endings)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
