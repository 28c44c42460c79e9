"""python -m skipnet lm generate"""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import harmonic_mean
from typing import TYPE_CHECKING, NotRequired, TypedDict

from tyro.conf import UseAppendAction

from runkit.cli.command import Options
from runkit.cli.console import say
from runkit.errors import UserError, naming
from runkit.settings import as_plain, checked
from runkit.storage.files import read_text
from runkit.storage.paths import local_path
from skipnet.lm.commands.model_flags import ModelFlags
from skipnet.lm.decoding.results import Generation, skip_ratio
from skipnet.lm.settings import DecodeSettings

if TYPE_CHECKING:
    from skipnet.lm.decoding.prompts import Prompt, Text
    from skipnet.lm.language_model import LanguageModel
    from skipnet.lm.runs.labels import Classifier
    from skipnet.lm.runs.trained import TrainedRun


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Continue a prompt, greedily by default. One prompt's text appears as it is written.

    A run that was trained on a classification answers with its likeliest label.
    """

    TO_SAVE_MEMORY = "lower --max-new-tokens, or give --precision int8"

    source: ModelFlags
    decoding: DecodeSettings
    prompt: UseAppendAction[list[str]] = field(default_factory=list)
    """Repeat the flag for a batch."""
    prompt_file: UseAppendAction[list[Path]] = field(default_factory=list)
    """A file that is one prompt."""
    prompts: Path | None = None
    """A file with a prompt on each line, or a .jsonl file whose records have prompt or messages."""
    system: str | None = None
    """The system message of a chat, which takes the place of a run's task template."""
    raw: bool = False
    """Omit the chat template, or a run's task template."""
    task: str | None = None
    """Whose template to put round the prompt, where a run has several tasks."""
    picture: Path | None = None
    """Draw the layers that each token of the first prompt used, as a .png, .svg or .pdf."""


class Generated(TypedDict, total=False):
    """One prompt's answer. Only a classification has the last two keys."""

    text: str
    token_ids: list[int]
    finished: bool
    outvoted: bool
    skipped_layers: list[list[int]]
    label: str
    probabilities: dict[str, float]


class GenerateResult(Generated):
    """With several prompts, or with --prompts, the answers are in `generations`."""

    generations: NotRequired[list[Generated]]
    skip_ratio: float
    tokens_per_second: float


def main(flags: Flags) -> GenerateResult:
    texts = _texts(flags)
    if flags.picture:
        from skipnet.lm.report.picture import draw_layers, picture_path

        inputs = flags.prompts, flags.source.calibration, flags.source.vocabulary
        picture_path(flags.picture, [*flags.prompt_file, *inputs])
    settings = as_plain(checked(flags.decoding))
    model, run = flags.source.load()
    if flags.raw or flags.system is not None:
        run = None
    if flags.task and not run:
        raise UserError("--task picks a run's template; give --run, without --raw or --system")
    classifier = _classifier(flags, model, run) if run else None

    prompts = []
    for where, text in texts:
        with naming(where) if len(texts) > 1 or flags.prompts else nullcontext():
            prompts.append(_encoded(flags, model, run, text))
            if classifier:
                classifier.check_fits(prompts[-1])
            else:
                window = model.engine.architecture.window
                prompts[-1].check_fits(flags.decoding.max_new_tokens, window)

    alone = len(prompts) == 1 and not flags.prompts
    if classifier:
        generations, rows = _labels(classifier, model, prompts, flags.decoding.batch_size)
    else:
        if alone and not flags.json:
            stream = model.stream(prompts[0], **settings)
            for piece in stream:
                print(piece, end="", flush=True)
            generations = stream.finish()
        else:
            generations = model.generate_many(prompts, **settings)
        rows = [_row(generation) for generation in generations]
    if flags.picture:
        # A label has one pass, however many tokens spell it.
        drawn = generations[0].token_ids[: len(generations[0].skipped)]
        draw_layers(replace(generations[0], token_ids=drawn), model.tokenizer, flags.picture)
    result = GenerateResult(
        skip_ratio=skip_ratio(generations),
        tokens_per_second=harmonic_mean(g.tokens_per_second for g in generations),
    )
    return {**rows[0], **result} if alone else {"generations": rows, **result}


def describe(result: GenerateResult) -> str:
    rows = result.get("generations", [])
    if "label" in result:
        say(f"[probability {result['probabilities'][result['label']]:.3f}]")
        return result["text"]
    cut = not all(row["finished"] for row in rows or [result])
    say(
        f"\n[{result['tokens_per_second']:.0f} tokens/s, {result['skip_ratio']:.0%} of layers "
        f"skipped{', stopped at --max-new-tokens' * cut}]"
    )
    return "\n\n".join(f"[{number}] {row['text']}" for number, row in enumerate(rows, 1))


def _texts(flags: Flags) -> list[tuple[str, "Text"]]:
    """Each prompt, after the name that messages give it."""
    given = [*flags.prompt, *map(read_text, map(local_path, flags.prompt_file))]
    texts: list[tuple[str, Text]] = [(f"prompt {n}", text) for n, text in enumerate(given, 1)]
    if flags.prompts:
        from skipnet.lm.tasks.prompt_files import read_prompts

        texts += read_prompts(local_path(flags.prompts))
    if not texts:
        raise UserError("no prompt; give --prompt TEXT, --prompt-file FILE or --prompts FILE")
    if flags.system is None:
        return texts
    if flags.raw:
        raise UserError("--system needs the chat template; drop it or --raw")
    return [(where, _after_system(flags.system, text)) for where, text in texts]


def _after_system(system: str, text: "Text") -> "Text":
    """A conversation keeps a system message of its own."""
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    if any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _encoded(
    flags: Flags, model: "LanguageModel", run: "TrainedRun | None", text: "Text"
) -> "Prompt":
    if run is None:
        return model.encode(text, raw=flags.raw)
    from skipnet.lm.runs.prompting import task_prompt

    return task_prompt(run, model, text, flags.task)


def _classifier(flags: Flags, model: "LanguageModel", run: "TrainedRun") -> "Classifier | None":
    if not (task := run.task(flags.task)).words:
        return None
    if flags.decoding.temperature or flags.decoding.beams > 1:
        raise UserError(
            f"{run.directory.path}: answers with its likeliest label; drop --temperature and "
            "--beams, or give --raw"
        )
    from skipnet.lm.runs.labels import Classifier

    return Classifier(model, task)


def _labels(
    classifier: "Classifier", model: "LanguageModel", prompts: list["Prompt"], batch_size: int
) -> tuple[list[Generation], list[Generated]]:
    """As in `evaluate`, the speed counts the tokens that were read."""
    from runkit.stopwatch import Stopwatch

    with Stopwatch() as watch:
        answers = classifier(prompts, batch_size)
    rate = sum(answer.prompt_tokens for answer in answers) / watch.seconds
    generations = [
        Generation(
            text=answer.text,
            skipped=answer.skipped,
            prompt_tokens=answer.prompt_tokens,
            token_ids=model.tokenizer.encode(answer.text),
            finished=True,
            outvoted=False,
            tokens_per_second=rate,
            passes=1,
        )
        for answer in answers
    ]
    pairs = zip(generations, map(classifier.label_of, answers), strict=True)
    return generations, [{**_row(generation), **label} for generation, label in pairs]


def _row(generation: Generation) -> Generated:
    return {
        "text": generation.text,
        "token_ids": generation.token_ids,
        "finished": generation.finished,
        "outvoted": generation.outvoted,
        "skipped_layers": [layers.nonzero()[0].tolist() for layers in generation.skipped],
    }
