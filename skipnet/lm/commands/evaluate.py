"""python -m skipnet lm evaluate"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runkit.cli.command import Options
from runkit.cli.console import table
from runkit.storage.paths import local_path
from skipnet.lm.commands.model_flags import ModelFlags

if TYPE_CHECKING:
    from skipnet.lm.runs.evaluation import EvalResult


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Score and time a run, or a pretrained model, on a task."""

    TO_SAVE_MEMORY = "lower --batch-size, or give --precision int8"

    source: ModelFlags
    data: Path
    """A file, a translation's common stem, or a folder with a dev or validation file."""
    task: str | None = None
    """By default the run's, or chat for a file of messages."""
    batch_size: int | None = None
    """By default the one at which the run chose its setting, or 8."""
    examples: int | None = None
    """Use only this many, evenly spaced."""
    voting: bool = False
    """Let a batch's majority decide each layer, and report how many texts that changed."""


def main(flags: Flags) -> "EvalResult":
    from skipnet.lm.runs.evaluation import evaluate
    from skipnet.lm.tasks.reading import default_task

    task = flags.task
    if not task and not flags.source.run:
        task = default_task(local_path(flags.data), "test")
    model, run = flags.source.load()
    options = {name: getattr(flags, name) for name in ("batch_size", "examples", "voting")}
    return evaluate(model, flags.data, task, run, **options)


def describe(result: "EvalResult") -> str:
    return table({key: {result["task"]: value} for key, value in result.items() if key != "task"})
