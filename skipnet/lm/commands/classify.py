"""python -m skipnet lm classify"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional, UseAppendAction

from runkit.cli.command import Options
from runkit.errors import UserError
from skipnet.lm.commands.model_flags import ModelFlags
from skipnet.lm.settings import DecodeSettings

if TYPE_CHECKING:
    from skipnet.lm.runs.classification import ClassifiedFile


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Copy a table to a CSV file, with each row's label and every label's probability."""

    TO_SAVE_MEMORY = "lower --batch-size, or give --precision int8"

    file: Positional[Path]
    """A table with the columns that the run's template names."""
    out: Path
    """The CSV file to write."""
    source: ModelFlags
    task: str | None = None
    """Which one, where a run has several."""
    column: UseAppendAction[list[str]] = field(default_factory=list)
    """The column of text, if it had another name in training. Repeat it for each field."""
    batch_size: int = DecodeSettings.batch_size
    """How many rows are read together."""


def main(flags: Flags) -> "ClassifiedFile":
    if not flags.source.run:
        raise UserError("give --run, a run that was trained on a classification")
    from skipnet.lm.runs.classification import classify_file

    model, run = flags.source.load()
    assert run
    return classify_file(
        model,
        run,
        flags.file,
        flags.out,
        task=flags.task,
        columns=flags.column,
        batch_size=flags.batch_size,
    )


def describe(result: "ClassifiedFile") -> str:
    counts = ", ".join(f"{label} ({count:,})" for label, count in result["labels"].items())
    empty = f"; {result['empty']:,} with no text got no label" if result["empty"] else ""
    return f"wrote {result['rows']:,} rows to {result['out']}; labels: {counts}{empty}"
