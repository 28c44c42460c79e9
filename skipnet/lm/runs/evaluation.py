"""A model's score and speed on a task's examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict, cast

import numpy as np

from runkit.errors import UserError
from runkit.settings import parse
from runkit.stopwatch import Stopwatch
from runkit.storage.paths import local_path
from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.decoding.results import Answer, Generation, skip_ratio
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.labels import Classifier
from skipnet.lm.runs.trained import TrainedRun
from skipnet.lm.settings import DecodeSettings
from skipnet.lm.tasks.metrics import Counts, counts_of, majority_score, scores_of
from skipnet.lm.tasks.reading import default_task, read_examples
from skipnet.lm.tasks.task import Example, Task, task_named
from skipnet.lm.training.settings import ChoiceSettings


class EvalResult(TypedDict, total=False):
    """docs/lm/training.md says what each key means, and which tasks have it."""

    task: str
    metric: str
    score: float
    accuracy: float
    f1: float
    matthews: float
    bleu: float
    skip_ratio: float
    mask_variance: float
    examples: int
    seconds: float
    tokens_per_second: float
    majority_score: float
    outvoted: float
    unfinished: int
    batch_size: int
    voting: bool
    changed_by_voting: float


@dataclass(frozen=True)
class Evaluation:
    task: Task
    references: list[str]
    answers: Sequence[Answer]
    seconds: float
    """Of the model's work on tokenised prompts, without compiling."""

    @cached_property
    def counts(self) -> Counts:
        return counts_of(self.task, [a.text.strip() for a in self.answers], self.references)

    def summary(self) -> EvalResult:
        """Tokens are those written; for a classification, those read after the shared prefix."""
        scores = scores_of(self.task, self.counts.sum(0))
        read = sum(answer.prompt_tokens for answer in self.answers)
        written = [answer for answer in self.answers if isinstance(answer, Generation)]
        tokens = sum(len(g.token_ids) for g in written) or read
        result = {
            "task": self.task.name,
            "metric": self.task.metric,
            "score": scores[self.task.metric],
            **scores,
            "skip_ratio": skip_ratio(self.answers),
            "mask_variance": float(np.concatenate([a.skipped for a in self.answers]).var(0).mean()),
            "examples": len(self.answers),
            "seconds": self.seconds,
            "tokens_per_second": tokens / self.seconds,
        }
        if self.task.words:
            result["majority_score"] = majority_score(self.task, self.references)
        if written:
            result["outvoted"] = float(np.mean([g.outvoted for g in written]))
            result["unfinished"] = sum(not g.finished for g in written)
        return cast(EvalResult, result)


@dataclass(frozen=True)
class EvalSet:
    """A task's examples, tokenised once for all the models that share a tokenizer."""

    task: Task
    prompts: list[Prompt]
    references: list[str]
    max_new_tokens: int
    voting: bool = False

    @classmethod
    def of(
        cls, task: Task, examples: Sequence[Example], model: LanguageModel, chat: bool, voting: bool
    ) -> "EvalSet":
        opening, raw = task.instruction, task.is_raw(chat)
        prompts = [model.encode(e.text, raw=raw, instruction=opening) for e in examples]
        references = [example.answer for example in examples]
        longest = max(len(model.tokenizer.encode(answer)) for answer in set(references))
        room = model.engine.architecture.window - max(prompt.length for prompt in prompts)
        return cls(task, prompts, references, max(1, min(room, 8 + 3 * longest // 2)), voting)

    def answer(self, model: LanguageModel, prompts: list[Prompt], size: int) -> Sequence[Answer]:
        if self.task.words:
            return Classifier(model, self.task)(prompts, size)
        return model.generate_many(
            prompts, max_new_tokens=self.max_new_tokens, batch_size=size, voting=self.voting
        )

    def evaluate(self, model: LanguageModel, batch_size: int) -> Evaluation:
        """Answer every prompt, and time that."""
        parse(DecodeSettings, {"batch_size": batch_size})
        # A program's first run is slow even once it is compiled.
        self.answer(model, self.prompts[:batch_size], batch_size)
        with Stopwatch() as watch:
            answers = self.answer(model, self.prompts, batch_size)
        return Evaluation(self.task, self.references, answers, watch.seconds)


def evaluate(
    model: LanguageModel,
    data: str | Path,
    task: str | None = None,
    run: TrainedRun | None = None,
    *,
    batch_size: int | None = None,
    examples: int | None = None,
    voting: bool = False,
) -> EvalResult:
    """Score and time a model on a task.

    Args:
        model: What to evaluate, under its own skip policy.
        data: A file, a translation's common stem, or a folder with a validation file.
        task: By default the run's, or `chat` for a file of `messages`.
        run: Prompts are formed as it formed them; with no run, in the model's chat template.
        batch_size: By default the one at which the run chose its setting, or 8.
        examples: Use only this many, evenly spaced.
        voting: Let a batch's majority decide each layer, and count the texts that this changes.

    Returns:
        The score in points, with the skip ratio and the speed.

    Raises:
        UserError: If the task is unknown, or `data` does not hold its examples.
    """
    eval_set = read_eval_set(model, data, task, run, examples, voting)
    if batch_size is None:
        batch_size = (run.choice if run else ChoiceSettings).batch_size
    evaluation = eval_set.evaluate(model, batch_size)
    result = evaluation.summary()
    result.update({"batch_size": batch_size, "voting": voting})
    if voting:
        alone = replace(eval_set, voting=False).answer(model, eval_set.prompts, batch_size)
        pairs = zip(evaluation.answers, alone, strict=True)
        result["changed_by_voting"] = float(np.mean([a.text != b.text for a, b in pairs]))
    return result


def read_eval_set(
    model: LanguageModel,
    data: str | Path,
    task: str | None,
    run: TrainedRun | None,
    count: int | None,
    voting: bool = False,
) -> EvalSet:
    """The task's validation examples, or `count` of them. See `evaluate`."""
    chosen = run.task(task) if run else task_named(task or default_task(local_path(data), "test"))
    examples = read_examples(chosen, local_path(data), "test")
    if count is not None and count < 1:
        raise UserError(f"--examples is {count}; give 1 or more")
    if count is not None and count < len(examples):
        examples = [examples[index * len(examples) // count] for index in range(count)]
    return EvalSet.of(chosen, examples, model, run.settings.chat if run else True, voting)
