"""python -m skipnet lm train"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import HostOptions, RecipeOptions, Result
from runkit.cli.console import table
from runkit.errors import UserError
from skipnet.lm.training.settings import Recipe

_SHOWN = "skip_ratio", "speed_up"


@dataclass(frozen=True, kw_only=True)
class Flags(Recipe, HostOptions, RecipeOptions):
    """Fine-tune a model, teach it to skip layers, and choose the fastest setting that is as good.

    The same command resumes an interrupted run.
    """

    TO_SAVE_MEMORY = "lower --batch-tokens or --row-tokens, or add --rematerialise, in a new --out"

    data: tuple[Path, ...] = ()
    """The training file or its folder; one path for all the tasks, or one for each."""
    out: Path | None = None
    """The run directory."""
    instructions: Path | None = None
    """Instruction data for stage 1, which otherwise uses the task's."""


def main(flags: Flags) -> Result:
    if flags.out is None:
        raise UserError("give --out, the folder for the run")
    from skipnet.lm.runs.pipeline import train

    options = flags.arguments()
    return dict(train(data=flags.data, out=flags.out, instructions=flags.instructions, **options))


def describe(result: Result) -> str:
    from skipnet.lm.runs.choice import name_of

    finished = f"finished stages: {', '.join(result['stages'])}"
    if "chosen" not in result:
        return finished
    rows = {
        name_of(c["stage"], c["threshold"]): c["scores"] | {key: c[key] for key in _SHOWN}
        for c in result["candidates"]
    }
    chosen = name_of(result["chosen"]["stage"], result["chosen"]["threshold"])
    return f"{finished}\non held-out training data:\n{table(rows)}\nchosen: {chosen}"
