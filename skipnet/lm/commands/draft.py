"""python -m skipnet lm draft"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runkit.cli.command import Options
from runkit.storage.paths import local_path
from skipnet.lm.settings import DraftSettings

if TYPE_CHECKING:
    from skipnet.lm.drafts.stored import DraftRunResult


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Train a draft head, with which a pretrained model writes the same text in fewer passes."""

    TO_SAVE_MEMORY = "lower --batch-size or --tokens"

    model: str
    """A Hugging Face name or a local folder."""
    data: Path
    """Prompts like those that the model will be given, in a file as for generate --prompts."""
    task: str | None = None
    """Read --data as this task's examples, such as instructions for Alpaca or Dolly records."""
    out: Path | None = None
    """The run directory. By default it is in the cache, where every command finds it."""
    raw: bool = False
    """Omit the chat template."""
    settings: DraftSettings


def main(flags: Flags) -> "DraftRunResult":
    from skipnet.lm.drafts.stored import train_draft_head
    from skipnet.lm.tasks.prompt_files import read_prompts
    from skipnet.lm.tasks.reading import read_examples
    from skipnet.lm.tasks.task import task_named

    if flags.task:
        examples = read_examples(task_named(flags.task), local_path(flags.data), "train")
        prompts = [e.text.strip() if isinstance(e.text, str) else e.text for e in examples]
    else:
        prompts = [text for _, text in read_prompts(local_path(flags.data))]
    return train_draft_head(flags.model, prompts, flags.out, flags.settings, raw=flags.raw)


def describe(result: "DraftRunResult") -> str:
    return (
        f"wrote {result['run']}\non held-out prompts a pass yields {result['tokens_per_pass']:.2f} "
        f"tokens, against {result['lookup_tokens_per_pass']:.2f} with look-up alone"
    )
