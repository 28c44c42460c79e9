"""python -m skipnet lm serve"""

import signal
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runkit.cli.command import Options
from runkit.settings import checked
from skipnet.lm.commands.model_flags import ModelFlags
from skipnet.lm.serving.settings import ServerSettings

if TYPE_CHECKING:
    from skipnet.lm.serving.server import ServeResult


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Answer OpenAI's chat and completions API on 127.0.0.1, until Ctrl-C."""

    TO_SAVE_MEMORY = "lower --batch-size or --max-context, or give --precision int8"

    source: ModelFlags
    server: ServerSettings
    task: str | None = None
    """Whose template to put round each prompt, where a run has several tasks."""
    raw: bool = False
    """Omit the run's task template, and write text in place of a label."""


def main(flags: Flags) -> "ServeResult":
    settings = checked(flags.server)
    model, run = flags.source.load()
    from skipnet.lm.serving.server import serve

    # A service manager's signal then ends the server as cleanly as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    name = str(flags.source.run or flags.source.model)
    return serve(model, None if flags.raw else run, settings, task=flags.task, name=name)


def describe(result: "ServeResult") -> str:
    return f"stopped serving at {result['url']}, after {result['generated_tokens']:,} tokens"
