"""The HTTP routes, and who may call them."""

import asyncio
import re
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from runkit.errors import UserError
from skipnet.lm.serving.answering import Answerer
from skipnet.lm.serving.errors import ApiError, error_response
from skipnet.lm.serving.requests import ChatBody, CompletionBody
from skipnet.lm.serving.responses import streamed_response, whole_response
from skipnet.lm.serving.worker import Ticket, Worker

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.I)


def build_app(answerer: Answerer, worker: Worker, name: str, max_request_bytes: int) -> Starlette:
    """OpenAI's API for one model, which answers to any name."""
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "skipnet",
        "max_model_len": answerer.context,
    }

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def health(_: Request) -> Response:
        return JSONResponse(worker.load)

    def completions(path: str, kind: type[ChatBody | CompletionBody]) -> Route:
        endpoint = _Completions(kind, answerer, worker, name, max_request_bytes)
        return Route(path, endpoint, methods=["POST"])

    return Starlette(
        routes=[
            completions("/v1/chat/completions", ChatBody),
            completions("/v1/completions", CompletionBody),
            Route("/v1/models", models),
            Route("/health", health),
        ],
        middleware=[Middleware(_LocalOnly)],
        exception_handlers=dict.fromkeys([UserError, HTTPException, Exception], error_response),
    )


@dataclass(frozen=True)
class _LocalOnly:
    """Any web page can make a browser post to 127.0.0.1, or point its own name at that address.

    Browsers state the page's origin on every post, and this server has no pages of its own.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        if not _LOOPBACK.fullmatch(request.headers.get("host", "")):
            refusal = "the Host header names another machine; connect to 127.0.0.1 or localhost"
        elif "origin" in request.headers:
            refusal = "requests from web pages are refused; call the server from a program"
        else:
            return await self.app(scope, receive, send)
        response = await error_response(request, ApiError(refusal, 403))
        await response(scope, receive, send)


@dataclass(frozen=True)
class _Completions:
    """An ASGI endpoint, so that its ticket lasts until the response's last byte is sent."""

    kind: type[ChatBody | CompletionBody]
    answerer: Answerer
    worker: Worker
    name: str
    max_request_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The place is taken before the body is read, so the queue bounds the bodies in memory too.
        with suppress(ClientDisconnect), Ticket(self.worker) as ticket:
            response = await self._response(Request(scope, receive), ticket)
            await response(scope, receive, send)

    async def _response(self, request: Request, ticket: Ticket) -> Response:
        body = self.kind.parse(await self._content(request))
        chat = isinstance(body, ChatBody)
        if isinstance(body, CompletionBody):
            ticket.reserve(len(body.prompts))
        questions = await asyncio.to_thread(self.answerer.questions, body)
        answers = [self.answerer.answer(question, ticket) for question in questions]
        if body.stream:
            events = streamed_response(answers, self.name, chat, body.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream")
        return JSONResponse(
            await _while_connected(request, whole_response(answers, self.name, chat))
        )

    async def _content(self, request: Request) -> bytes:
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > self.max_request_bytes:
                message = f"the request is over {self.max_request_bytes:,} bytes; send less at once"
                raise ApiError(message, 413)
        return bytes(content)


async def _while_connected[T](request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Starlette notices that a client has gone only while it streams a response."""
    # Once the body has been read, the only message still to come is the disconnection.
    working, gone = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        gone.cancel()
