"""The one thread that runs the model, and the queue in front of it.

The scheduler is not thread-safe, and a decoding step would block the event loop. So the loop
sends commands to this thread, which sends results back through each job's own queue.
"""

import asyncio
import logging
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypedDict

from runkit.errors import UserError
from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.decoding.results import Generation
from skipnet.lm.decoding.scheduler import Request
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.serving.errors import ApiError, as_api_error
from skipnet.lm.settings import DecodeSettings

_log = logging.getLogger(__name__)


class Load(TypedDict):
    prompts: int
    """How many hold a place in the queue, running or not."""
    running: int
    """How many rows of the batch are in use."""
    generated_tokens: int
    """Since the server started, in answers that were completed."""


@dataclass(eq=False)
class _Job:
    """Made on the event loop. The worker puts results in it, or an error that ends them."""

    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    results: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)

    def put(self, result: Any) -> None:
        self.loop.call_soon_threadsafe(self.results.put_nowait, result)

    async def get(self) -> Any:
        if isinstance(result := await self.results.get(), Exception):
            raise result
        return result


class Worker:
    """Decodes `rows` prompts together, and lets `max_queue` more wait."""

    def __init__(self, model: LanguageModel, rows: int, max_queue: int) -> None:
        self.capacity, self.places_taken = rows + max_queue, 0
        self._new_scheduler = partial(model.scheduler, rows=rows)
        self._scheduler = self._new_scheduler()
        self._commands = queue.SimpleQueue[Callable[[], None]]()
        self._decoding: dict[_Job, Request] = {}
        self._calls = deque[tuple[_Job, Callable[[], Any]]]()
        self._running, self._generated_tokens, self._stopped = 0, 0, False
        self._thread = threading.Thread(target=self._work, name="skipnet worker", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Fail the jobs in hand, and wait for the thread to end."""
        self._commands.put(self._shut_down)
        self._thread.join()

    @property
    def load(self) -> Load:
        return Load(
            prompts=self.places_taken,
            running=self._running,
            generated_tokens=self._generated_tokens,
        )

    def generate(self, prompt: Prompt, settings: DecodeSettings) -> _Job:
        """Its results are pieces of text, and then the `Generation`."""
        self._commands.put(partial(self._submit, job := _Job(), prompt, settings))
        return job

    def call(self, function: Callable[[], Any]) -> _Job:
        """Run `function` between two decoding steps."""
        job = _Job()
        self._commands.put(lambda: self._calls.append((job, function)))
        return job

    def cancel(self, job: _Job) -> None:
        self._commands.put(partial(self._drop, job))

    def _work(self) -> None:
        while not self._stopped:
            if not self._commands.empty() or not (self._calls or self._decoding):
                self._commands.get()()
            else:
                # One of each, so that scoring a long list does not stall the streams.
                if self._calls:
                    self._run_call(*self._calls.popleft())
                if self._decoding:
                    self._step()
            self._running = self._scheduler.running

    def _submit(self, job: _Job, prompt: Prompt, settings: DecodeSettings) -> None:
        try:
            self._decoding[job] = self._scheduler.submit(prompt, settings)
        except Exception as error:
            job.put(_reported(error))

    def _run_call(self, job: _Job, function: Callable[[], Any]) -> None:
        try:
            job.put(function())
        except Exception as error:
            job.put(_reported(error))

    def _step(self) -> None:
        try:
            jobs = {id(request): job for job, request in self._decoding.items()}
            for request in self._scheduler.step():
                job = jobs[id(request)]
                if text := request.new_text():
                    job.put(text)
                if request.result is not None:
                    self._generated_tokens += len(request.result.token_ids)
                    job.put(self._decoding.pop(job).result)
        except Exception as error:
            # A failed step, such as one that ran out of memory, may have lost its cache.
            self._fail_decoding(_reported(error))

    def _fail_decoding(self, error: ApiError) -> None:
        for job in self._decoding:
            job.put(error)
        self._decoding, self._scheduler = {}, self._new_scheduler()

    def _drop(self, job: _Job) -> None:
        if job in self._decoding:
            self._scheduler.cancel(self._decoding.pop(job))
        self._calls = deque(call for call in self._calls if call[0] is not job)

    def _shut_down(self) -> None:
        self._stopped = True
        for job in [*self._decoding, *(job for job, _ in self._calls)]:
            job.put(ApiError("the server is shutting down; try again later", 503))


class Ticket:
    """One HTTP request's places in the queue. Leaving it frees them, and cancels their work."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._places = worker, 0
        self._jobs: list[_Job] = []

    def __enter__(self) -> Self:
        self.reserve(1)
        return self

    def __exit__(self, *_: object) -> None:
        for job in self._jobs:
            self._worker.cancel(job)
        self._worker.places_taken -= self._places

    def reserve(self, places: int) -> None:
        """Hold this many places in all. Raises an `ApiError` if the queue lacks them."""
        worker, more = self._worker, places - self._places
        if places > worker.capacity:
            message = (
                f"{places:,} prompts could never fit the queue; send {worker.capacity} at most"
            )
            raise ApiError(message, param="prompt")
        if worker.places_taken + more > worker.capacity:
            raise ApiError("the queue is full; try again shortly", 429, code="queue_full")
        worker.places_taken += more
        self._places = places

    async def generate(
        self, prompt: Prompt, settings: DecodeSettings
    ) -> AsyncIterator[str | Generation]:
        """Pieces of text as they are decoded, and then the whole result."""
        self._jobs.append(job := self._worker.generate(prompt, settings))
        while isinstance(result := await job.get(), str):
            yield result
        yield result

    async def call[T](self, function: Callable[[], T]) -> T:
        """The result of `function`, run on the model's thread."""
        self._jobs.append(job := self._worker.call(function))
        return await job.get()


def _reported(error: Exception) -> ApiError:
    if not isinstance(error, UserError):
        _log.error("a request failed", exc_info=error)
    return as_api_error(error)
