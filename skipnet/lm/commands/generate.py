"""python -m skipnet lm generate"""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

from tyro.conf import UseAppendAction

from runkit.cli.command import Options, Result
from runkit.cli.console import say
from runkit.errors import UserError
from runkit.settings import as_plain, checked
from runkit.storage.files import read_text
from runkit.storage.paths import local_path
from skipnet.lm.commands.model_flags import ModelFlags
from skipnet.lm.decoding.results import Generation, skip_ratio
from skipnet.lm.settings import DecodeSettings


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Continue a prompt, greedily by default. One prompt's text appears as it is written."""

    TO_SAVE_MEMORY = "lower --max-new-tokens, or give --precision int8"

    source: ModelFlags
    decoding: DecodeSettings
    prompt: UseAppendAction[list[str]] = field(default_factory=list)
    """Repeat the flag for a batch."""
    prompt_file: UseAppendAction[list[Path]] = field(default_factory=list)
    """A file that is one prompt."""
    system: str | None = None
    """The system message of a chat, which takes the place of a run's task template."""
    raw: bool = False
    """Omit the chat template, or a run's task template."""
    task: str | None = None
    """Whose template to put round the prompt, where a run has several tasks."""
    picture: Path | None = None
    """Draw the layers that each token of the first prompt used, as a .png, .svg or .pdf."""


def main(flags: Flags) -> Result:
    texts: list[Any] = [*flags.prompt, *map(read_text, map(local_path, flags.prompt_file))]
    if not texts:
        raise UserError("no prompt; give --prompt TEXT or --prompt-file FILE")
    if flags.picture:
        from skipnet.lm.report.picture import draw_layers, picture_path

        source = flags.source
        picture_path(flags.picture, [*flags.prompt_file, source.calibration, source.vocabulary])
    if flags.system is not None:
        if flags.raw:
            raise UserError("--system needs the chat template; drop it or --raw")
        system = {"role": "system", "content": flags.system}
        texts = [[system, {"role": "user", "content": text}] for text in texts]
    settings = as_plain(checked(flags.decoding))
    model, run = flags.source.load()
    if run and not flags.raw and flags.system is None:
        texts = [run.prompt(model, text, flags.task) for text in texts]
    elif flags.task:
        raise UserError("--task picks a run's template; give --run, without --raw or --system")

    if flags.json or len(texts) > 1:
        generations = model.generate_many(texts, raw=flags.raw, **settings)
    else:
        stream = model.stream(texts[0], raw=flags.raw, **settings)
        for piece in stream:
            print(piece, end="", flush=True)
        generations = stream.finish()
    if flags.picture:
        draw_layers(generations[0], model.tokenizer, flags.picture)
    rows = [_row(generation) for generation in generations]
    return (rows[0] if len(rows) == 1 else {"generations": rows}) | {
        "skip_ratio": skip_ratio(generations),
        "tokens_per_second": harmonic_mean(g.tokens_per_second for g in generations),
    }


def describe(result: Result) -> str:
    rows = result.get("generations", [])
    cut = not all(row["finished"] for row in rows or [result])
    say(
        f"\n[{result['tokens_per_second']:.0f} tokens/s, {result['skip_ratio']:.0%} of layers "
        f"skipped{', stopped at --max-new-tokens' * cut}]"
    )
    return "\n\n".join(f"[{number}] {row['text']}" for number, row in enumerate(rows, 1))


def _row(generation: Generation) -> Result:
    return {
        "text": generation.text,
        "token_ids": generation.token_ids,
        "finished": generation.finished,
        "outvoted": generation.outvoted,
        "skipped_layers": [layers.nonzero()[0].tolist() for layers in generation.skipped],
    }
