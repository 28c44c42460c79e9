"""A task is a prompt template, the column that answers it, and a metric."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runkit.errors import UserError
from skipnet.transformer.loading.chat import Message

Metric = Literal["accuracy", "f1", "matthews", "bleu"]


class Example(NamedTuple):
    text: str | list[Message]
    """The filled template, after its opening instruction; or for `chat`, the conversation."""
    answer: str


@dataclass(frozen=True)
class Task:
    name: str
    template: str
    """Text with {column} fields. What precedes the first is the instruction that all share."""
    answer: str
    metric: Metric = "bleu"
    labels: dict[str, str] = field(default_factory=dict)
    """From a classification's values in the file to the model's words. F1 is the last one's."""
    languages: tuple[str, str] | None = None

    @property
    def words(self) -> list[str]:
        return list(dict.fromkeys(self.labels.values()))

    @property
    def spellings(self) -> dict[str, str]:
        """From each of `words` to its first value in the file."""
        return {w: next(k for k, own in self.labels.items() if own == w) for w in self.words}

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self._parts if name))

    @property
    def instruction(self) -> str:
        return self._parts[0][0]

    def is_raw(self, chat: bool) -> bool:
        """Whether prompts omit the chat template, given --chat. A conversation never does."""
        return not chat and self != CHAT

    def fill(self, cells: Mapping[str, str]) -> str:
        text = "".join(literal + (cells[name] if name else "") for literal, name in self._parts)
        return text[len(self.instruction) :]

    def around(self, text: str) -> str:
        """Like `fill`, where `text` stands for all from the first field to the last."""
        literal, name = self._parts[-1]
        return text if name else text + literal

    @property
    def _parts(self) -> list[tuple[str, str | None]]:
        parts: list[tuple[str, str | None]] = []
        try:
            for literal, name, spec, _ in string.Formatter().parse(self.template):
                # An escaped brace ends a literal early.
                before = parts.pop()[0] if parts and not parts[-1][1] else ""
                parts.append((before + literal, f"{name}:{spec}" if spec else name))
        except ValueError as error:
            raise UserError(f"template {self.template!r}: {error}; write a brace as {{{{") from None
        if not any(name for _, name in parts):
            raise UserError(f"template {self.template!r}: has no {{column}} field; add one")
        return parts


_TEMPLATES = {
    "sst2": "Judge the sentiment, positive or negative.\n{sentence}\n",
    "cola": "Is the sentence grammatical, yes or no?\n{sentence}\n",
    "mrpc": "Do the two sentences mean the same, yes or no?\n{#1 String}\n{#2 String}\nSame?\n",
    "rte": "Does the claim follow from the text, yes or no?\n{sentence1}\nClaim: {sentence2}\n",
    "qnli": "Does the text answer the question, yes or no?\n{question}\nText: {sentence}\n",
    "instructions": "Follow the instruction.\n{instruction}\n",
    "chat": "{messages}",
}
_ANSWERS: dict[str, tuple[str, Metric, dict[str, str]]] = {
    "sst2": ("label", "accuracy", {"0": "negative", "1": "positive"}),
    "cola": ("label", "matthews", {"0": "no", "1": "yes"}),
    "mrpc": ("Quality", "f1", {"0": "no", "1": "yes"}),
    "rte": ("label", "accuracy", {"not_entailment": "no", "entailment": "yes"}),
    "qnli": ("label", "accuracy", {"not_entailment": "no", "entailment": "yes"}),
    "instructions": ("output", "bleu", {}),
    "chat": ("messages", "bleu", {}),
}
BUILT_IN = {name: Task(name, template, *_ANSWERS[name]) for name, template in _TEMPLATES.items()}
CHAT = BUILT_IN["chat"]
_GERMAN_TO_ENGLISH = ("multi30k", "iwslt", "iwslt17")
_LANGUAGES = {"de": "German", "en": "English", "es": "Spanish", "fr": "French", "zh": "Chinese"}


def task_named(name: str, template: str | None = None, answer: str | None = None) -> Task:
    """A built-in task, a translation such as `en-zh` or `wmt23-en-de`, or the user's own."""
    if template is not None or answer is not None:
        if template is None or answer is None:
            raise UserError("your own task needs both --template and --answer")
        task = Task(name, template.replace("\\n", "\n"), answer)
        if answer in task.columns:
            raise UserError(f"the template shows the answer {{{answer}}}; take that field out")
        return task
    key = name.lower().replace("sst-2", "sst2")
    if key in BUILT_IN:
        return BUILT_IN[key]
    pair = "de-en" if key in _GERMAN_TO_ENGLISH else key
    if match := re.fullmatch(r"(?:\w+[-:])?([a-z]{2})-([a-z]{2})", pair):
        source, target = match.groups()
        names = " to ".join(_LANGUAGES.get(code, code) for code in (source, target))
        return Task(key, f"Translate {names}.\n{{source}}\n", "target", languages=(source, target))
    raise UserError(
        f"unknown task {name}; use {', '.join([*BUILT_IN, *_GERMAN_TO_ENGLISH[:2]])}, a language "
        "pair such as en-zh, or your own with --template and --answer"
    )
