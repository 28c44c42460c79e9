"""Which of a classification's labels follows a prompt, even where labels start alike."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from runkit.cli.console import progress_bar
from skipnet.lm.decoding.prompts import Prompt, batch_of
from skipnet.lm.decoding.results import Classification
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.scoring import AfterPrompt, log_probabilities_after
from skipnet.lm.settings import DecodeSettings
from skipnet.lm.tasks.task import Task

type Tokens = tuple[int, ...]


class Label(TypedDict):
    """A classification's answer, with every label spelt as in the training file."""

    label: str
    probabilities: dict[str, float]


class Classifier:
    """Scores whole labels, as decoding would if it could write nothing else.

    A label is its tokens and then the end-of-text token. At each fork, where labels that agree
    so far go on differently, the model chooses among their next tokens. A label's probability
    is the product of the choices that lead to it, so the probabilities add up to 1.
    """

    def __init__(self, model: LanguageModel, task: Task) -> None:
        self._model, self._task = model, task
        self._labels = [(*model.tokenizer.encode(w), *model.end_tokens[:1]) for w in task.words]
        following: dict[Tokens, set[int]] = defaultdict(set)
        for tokens in self._labels:
            for index, token in enumerate(tokens):
                following[tokens[:index]].add(token)
        self._forks = {start: sorted(ways) for start, ways in following.items() if len(ways) > 1}

    def check_fits(self, prompt: Prompt) -> None:
        """Raises a `UserError` if `prompt` leaves too little room to tell the labels apart."""
        prompt.check_fits(1 + max(map(len, self._forks)), self._model.engine.architecture.window)

    def __call__(
        self, prompts: Sequence[Prompt], batch_size: int = DecodeSettings.batch_size
    ) -> list[Classification]:
        """The likeliest of the task's words for each prompt, whatever the other prompts."""
        if list(self._forks) == [()]:
            return self._model.classify(prompts, self._task.words, batch_size=batch_size)
        return [self._through_forks(p) for p in progress_bar(prompts, desc="classifying")]

    def label_of(self, answer: Classification) -> Label:
        """`answer` in the training file's spelling."""
        spellings = self._task.spellings
        probabilities = zip(spellings.values(), answer.probabilities.tolist(), strict=True)
        return Label(label=spellings[answer.text], probabilities=dict(probabilities))

    def _through_forks(self, prompt: Prompt) -> Classification:
        engine, policy = self._model.engine, self._model.policy
        skipped = np.stack(engine.read(batch_of([prompt]), policy).skipped, axis=1)
        after = AfterPrompt(prompt, skipped, policy)
        choices: dict[Tokens, float] = {}
        # The pass that reaches a late fork also predicts at the forks on its way.
        for longest in sorted(self._forks, key=len, reverse=True):
            if (*longest, self._forks[longest][0]) in choices:
                continue
            for index, predicted in enumerate(log_probabilities_after(engine, after, longest)):
                if ways := self._forks.get(start := longest[:index]):
                    total = np.logaddexp.reduce(predicted[ways])
                    choices |= {(*start, way): predicted[way] - total for way in ways}
        probabilities = np.exp(
            [
                sum(choices.get(tokens[: index + 1], 0) for index in range(len(tokens)))
                for tokens in self._labels
            ]
        )
        word = self._task.words[probabilities.argmax()]
        return Classification(word, skipped, len(prompt.rest), probabilities)
