"""python -m skipnet lm train"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runkit.cli.command import HostOptions, RecipeOptions
from runkit.cli.console import table
from runkit.errors import UserError
from skipnet.lm.training.settings import Recipe

if TYPE_CHECKING:
    from skipnet.lm.runs.stored import TrainResult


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


def main(flags: Flags) -> "TrainResult":
    if flags.out is None:
        raise UserError("give --out, the folder for the run")
    from skipnet.lm.runs.pipeline import train

    options = flags.arguments()
    return train(data=flags.data, out=flags.out, instructions=flags.instructions, **options)


def describe(result: "TrainResult") -> str:
    from skipnet.lm.runs.choice import name_of, objection

    finished = f"finished stages: {', '.join(result['stages'])}"
    if "chosen" not in result:
        return finished
    candidates, chosen = result["candidates"], result["chosen"]
    rows, notes = {}, []
    for candidate in candidates:
        name = name_of(candidate["stage"], candidate["threshold"])
        intervals = [f"{low:+.1f} to {high:+.1f}" for low, high in candidate["intervals"].values()]
        rows[name] = candidate["scores"] | {
            "95% interval, against dense": ", ".join(intervals) * (name != "dense"),
            "skip_ratio": candidate["skip_ratio"],
            "speed_up": candidate["speed_up"],
        }
        if reason := objection(candidate, candidates[0], result["choice"]["tolerance"]):
            notes.append(f"not {name}: {reason}")
    notes.append(f"chosen: {name_of(chosen['stage'], chosen['threshold'])}")
    if chosen["stage"] in ("pruned", "static"):
        notes.append("It skips the same layers for every input: export writes a smaller model.")
    if draft := result.get("draft"):
        notes.append(f"With its draft head, a pass yields {draft['tokens_per_pass']:.2f} tokens.")
    return "\n".join([finished, "on held-out training data:", table(rows), *notes])
