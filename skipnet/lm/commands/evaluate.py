"""python -m skipnet lm evaluate"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import Options, Result
from runkit.cli.console import table
from runkit.errors import UserError
from skipnet.lm.commands.model_flags import ModelFlags


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Score and time a run, or a pretrained model, on a task."""

    TO_SAVE_MEMORY = "lower --batch-size, or give --precision int8"

    source: ModelFlags
    data: Path
    """A file, a translation's common stem, or a folder with a dev or validation file."""
    task: str | None = None
    """By default the run's."""
    batch_size: int | None = None
    """By default the one at which the run chose its setting, or 8."""
    examples: int | None = None
    """Use only this many, evenly spaced."""
    voting: bool = False
    """Let a batch's majority decide each layer, and report how many texts that changed."""


def main(flags: Flags) -> Result:
    if not flags.task and not flags.source.run:
        raise UserError("give --task, such as sst2 or multi30k")
    from skipnet.lm.runs.evaluation import evaluate

    model, run = flags.source.load()
    options = {name: getattr(flags, name) for name in ("batch_size", "examples", "voting")}
    return dict(evaluate(model, flags.data, flags.task, run, **options))


def describe(result: Result) -> str:
    return table({key: {result["task"]: value} for key, value in result.items() if key != "task"})
