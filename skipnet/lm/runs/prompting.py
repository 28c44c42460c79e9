"""From what a user asks to the prompt that a run was trained to answer."""

from skipnet.lm.decoding.prompts import Prompt, Text
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.trained import TrainedRun
from skipnet.lm.tasks.task import CHAT
from skipnet.transformer.loading.chat import checked_messages, text_of


def task_prompt(run: TrainedRun, model: LanguageModel, text: Text, task: str | None) -> Prompt:
    """`run.prompt`, for chat messages too.

    A task's template holds one text. So a classification takes the last user message, and for
    other tasks a conversation of several messages goes through the chat template instead.
    """
    if isinstance(text, str):
        return run.prompt(model, text, task)
    chosen, messages = run.task(task), checked_messages(text)
    asked = [text_of(message) for message in messages if message["role"] == "user"]
    if chosen.words or (chosen != CHAT and len(asked) == len(messages) == 1):
        return run.prompt(model, "".join(asked[-1:]), task)
    return model.encode(messages)
