"""A run's training data: read, split, tokenised and packed."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runkit.cli.console import say
from runkit.errors import UserError
from skipnet.lm.decoding.prompts import encode_prompt
from skipnet.lm.tasks.holdout import hold_out
from skipnet.lm.tasks.reading import default_task, read_examples, with_labels_of
from skipnet.lm.tasks.task import BUILT_IN, CHAT, Example, Task, task_named
from skipnet.lm.training.packing import Encoded, Packer, row_length
from skipnet.lm.training.settings import TrainSettings
from skipnet.transformer.loading.tokenizer import Tokenizer

type Examples = list[tuple[Task, list[Example]]]


@dataclass(frozen=True)
class Corpus:
    training: Examples
    held_out: Examples
    instructions: Examples
    """For stage 1. Without them, it trains on the tasks."""

    @classmethod
    def read(
        cls, settings: TrainSettings, data: Sequence[Path], instructions: Path | None
    ) -> "Corpus":
        names = settings.task or (("custom",) if settings.template else ())
        if not names and len(data) == 1:
            names = (default_task(data[0], "train"),)
        if not names or len(set(names)) < len(names):
            raise UserError("give each --task once, such as sst2 or multi30k; see --help")
        if len(data) not in (1, len(names)):
            raise UserError("give --data: one folder for all the tasks, or a path for each")
        training, held_out = [], []
        for index, name in enumerate(names):
            path = data[index % len(data)]
            task = task_named(name, settings.template, settings.answer)
            task = with_labels_of(task, path) if settings.template else task
            examples = read_examples(task, path, "train")
            kept, held = hold_out(task, examples, settings.held_out, settings.seed)
            training.append((task, kept[: settings.max_examples]))
            held_out.append((task, held))
        task = BUILT_IN["instructions"]
        extra = [(task, read_examples(task, instructions, "train"))] if instructions else []
        return cls(training, held_out, extra)

    @property
    def classifying(self) -> bool:
        return all(task.words for task, _ in self.training)

    @property
    def fingerprint(self) -> str:
        parts = [examples for _, examples in self.training + self.held_out + self.instructions]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Encoder:
    settings: TrainSettings
    tokenizer: Tokenizer
    end_token: int
    window: int

    def packer(self, tasks: Examples, like: Packer | None = None) -> Packer:
        """`like` gives the rows' shape, so that the same programs serve."""
        encoded = [self._encoded(task, example) for task, examples in tasks for example in examples]
        # An example must fit the window, but a row may hold several, each counted from the start.
        asked = self.settings.row_tokens
        tokens = like.tokens if like else asked or min(row_length(encoded), self.window)
        longest = min(tokens, self.window)
        limit = "--row-tokens" if tokens < self.window else "the model's context window"
        fitting = [example for example in encoded if example.length <= longest]
        if not fitting:
            fix = "raise it" if tokens < self.window else "shorten them"
            raise UserError(f"every example is longer than {limit} ({longest:,} tokens); {fix}")
        if left_out := len(encoded) - len(fitting):
            say(
                f"leaving out {left_out:,} of {len(encoded):,} examples, which are longer than "
                f"{limit} ({longest:,} tokens)"
            )
        return Packer(fitting, tokens, self.settings.seed, like.answers if like else None)

    def _encoded(self, task: Task, example: Example) -> Encoded:
        if task == CHAT and not self.tokenizer.has_chat_template:
            raise UserError(
                f"{self.settings.model}: has no chat template to put messages in; give a chat "
                "model as --model, with a new --out"
            )
        raw = task.is_raw(self.settings.chat)
        prompt = encode_prompt(
            self.tokenizer, example.text, self.window, raw=raw, instruction=task.instruction
        )
        return Encoded(prompt, (*self.tokenizer.encode(example.answer), self.end_token))
