"""A server on 127.0.0.1, from its start to its end."""

import os
import socket
import threading
from contextlib import suppress
from typing import Self, TypedDict

import uvicorn

from runkit.cli.console import say
from runkit.errors import UserError
from runkit.settings import checked
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.trained import TrainedRun
from skipnet.lm.serving.answering import Answerer
from skipnet.lm.serving.app import build_app
from skipnet.lm.serving.settings import ServerSettings
from skipnet.lm.serving.worker import Worker

HOST = "127.0.0.1"
SHUTDOWN_SECONDS = 2


class ServeResult(TypedDict):
    url: str
    generated_tokens: int


class Server:
    """An OpenAI-compatible server that runs in the background, inside a `with` block.

    Args:
        model: What answers, under its own skip policy.
        run: If given, its task's template goes round each prompt, and a classification answers
            with its label.
        settings: The port and the limits.
        task: Which one, where the run has several.
        name: The model's name in responses.

    Attributes:
        url: The `base_url` for an OpenAI client, once the block has been entered.

    Raises:
        UserError: If a setting is wrong, or the port is taken.
    """

    url: str

    def __init__(
        self,
        model: LanguageModel,
        run: TrainedRun | None = None,
        settings: ServerSettings = ServerSettings(),
        *,
        task: str | None = None,
        name: str = "skipnet",
    ) -> None:
        settings = checked(settings)
        answerer = Answerer(model, run, task, settings)
        self._port = settings.port
        self._worker = Worker(model, settings.batch_size, settings.max_queue)
        config = uvicorn.Config(
            build_app(answerer, self._worker, name, settings.max_request_bytes),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)

    def __enter__(self) -> Self:
        try:
            listener = socket.create_server((HOST, self._port))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise UserError(f"{HOST}:{self._port}: {cause}; choose another --port") from None
        # Otherwise a streamed token can wait for the acknowledgement of the one before it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        self._thread = threading.Thread(target=self._uvicorn.run, args=[[listener]], daemon=True)
        self._worker.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        # The worker goes first, so that clients who are waiting hear why.
        self._worker.stop()
        self._uvicorn.should_exit = True
        self._thread.join()

    def wait(self) -> ServeResult:
        """Block until Ctrl-C."""
        with suppress(KeyboardInterrupt):
            while self._thread.is_alive():
                self._thread.join(1)
        return ServeResult(url=self.url, generated_tokens=self._worker.load["generated_tokens"])


def serve(
    model: LanguageModel,
    run: TrainedRun | None = None,
    settings: ServerSettings = ServerSettings(),
    *,
    task: str | None = None,
    name: str = "skipnet",
) -> ServeResult:
    """Answer OpenAI's API on 127.0.0.1 until Ctrl-C. The arguments and errors are `Server`'s.

    Returns:
        The address that it had, and how many tokens it wrote.
    """
    with Server(model, run, settings, task=task, name=name) as server:
        say(f"serving {name} at {server.url}; press Ctrl-C to stop")
        return server.wait()
