"""From a request's body to prompts, and from each prompt to its answer."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from runkit.errors import UserError
from skipnet.lm.decoding.prompts import Prompt, Text
from skipnet.lm.decoding.results import Generation
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.labels import Classifier, Label
from skipnet.lm.runs.prompting import task_prompt
from skipnet.lm.runs.trained import TrainedRun
from skipnet.lm.serving.errors import ApiError
from skipnet.lm.serving.logprobs import Logprobs, logprobs_of
from skipnet.lm.serving.requests import ChatBody, CompletionBody
from skipnet.lm.serving.settings import ServerSettings
from skipnet.lm.serving.worker import Ticket
from skipnet.lm.settings import DecodeSettings


class Question(NamedTuple):
    """One prompt of a request, checked and ready to run."""

    prompt: Prompt
    settings: DecodeSettings | None = None
    """None if nothing is to be decoded."""
    classifier: Classifier | None = None
    echo: str | None = None
    """The prompt's text, where the answer must repeat it."""
    logprobs: int | None = None


@dataclass(frozen=True)
class Ending:
    """What is known of an answer once its text is complete."""

    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int
    logprobs: Logprobs | None = None
    label: Label | None = None


class Answerer:
    """A model, with the task template and labels of its run if it has one."""

    def __init__(
        self, model: LanguageModel, run: TrainedRun | None, task: str | None, limits: ServerSettings
    ) -> None:
        if task and not run:
            raise UserError("--task picks a run's template; give --run, without --raw")
        self._model, self._run, self._task = model, run, task
        chosen = run.task(task) if run else None
        self._classifier = Classifier(model, chosen) if chosen and chosen.words else None
        self.context = min(limits.max_context, model.engine.architecture.window)
        self._default_max_tokens = limits.default_max_tokens

    def questions(self, body: ChatBody | CompletionBody) -> list[Question]:
        """Tokenise and check a request, on any thread. A bad one is a `UserError`."""
        if isinstance(body, ChatBody):
            return [self._question(body, self._templated(body.conversation), self._classifier)]
        if body.logprobs is not None and body.stream:
            raise ApiError("logprobs cannot be streamed; leave one out", param="logprobs")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("max_tokens is 0; give 1 or more, or echo", param="max_tokens")
        return [self._completion(body, given) for given in body.prompts]

    async def answer(self, question: Question, ticket: Ticket) -> AsyncIterator[str | Ending]:
        """Pieces of text, and then how the answer ended."""
        prompt, generation = question.prompt, None
        if classifier := question.classifier:
            [found] = await ticket.call(partial(classifier, [prompt]))
            yield found.text
            tokens = len(self._model.tokenizer.encode(found.text))
            yield Ending("stop", prompt.length, tokens, label=classifier.label_of(found))
            return
        if question.echo:
            yield question.echo
        if question.settings:
            async for result in ticket.generate(prompt, question.settings):
                if isinstance(result, Generation):
                    generation = result
                else:
                    yield result
        logprobs = None
        if question.logprobs is not None:
            asked = question.logprobs, question.echo is not None
            logprobs = await ticket.call(
                partial(logprobs_of, self._model, prompt, generation, *asked)
            )
        yield Ending(
            "stop" if generation and generation.finished else "length",
            prompt.length,
            len(generation.token_ids) if generation else 0,
            logprobs,
        )

    def _templated(self, text: Text) -> Prompt:
        if self._run:
            return task_prompt(self._run, self._model, text, self._task)
        return self._model.encode(text, raw=isinstance(text, str))

    def _completion(self, body: CompletionBody, given: str | list[int]) -> Question:
        """Token ids, and a text to be echoed and scored, are read with no template."""
        classifier = None
        if not isinstance(given, str):
            vocabulary = self._model.engine.architecture.vocabulary
            if not given or not 0 <= min(given) <= max(given) < vocabulary:
                message = f"give a text, or one or more token ids from 0 to {vocabulary - 1}"
                raise ApiError(message, param="prompt")
            prompt = Prompt((), tuple(given))
        elif body.echo:
            prompt = self._model.encode(given, raw=True)
        else:
            prompt, classifier = self._templated(given), self._classifier
        if classifier and body.logprobs is not None:
            message = "a label has no logprobs; leave them out, and read the choice's probabilities"
            raise ApiError(message, param="logprobs")
        question = self._question(body, prompt, classifier)._replace(logprobs=body.logprobs)
        if body.echo:
            text = given if isinstance(given, str) else self._model.tokenizer.decode(given)
            return question._replace(echo=text)
        return question

    def _question(
        self, body: ChatBody | CompletionBody, prompt: Prompt, classifier: Classifier | None
    ) -> Question:
        room, new = self.context - prompt.length, 1 if classifier else body.token_limit
        if new is None:
            new = max(1, min(room, self._default_max_tokens))
        if new > room:
            fix = f"shorten it, or give max_tokens {room}" if room > 0 else "shorten it"
            raise ApiError(
                f"the prompt has {prompt.length:,} tokens, and with {new:,} new ones is past this "
                f"server's maximum context length of {self.context:,}; {fix}",
                code="context_length_exceeded",
            )
        if classifier:
            classifier.check_fits(prompt)
        if classifier or not new:
            return Question(prompt, classifier=classifier)
        _, settings = self._model.checked([prompt], False, body.sampling | {"max_new_tokens": new})
        return Question(prompt, settings)
