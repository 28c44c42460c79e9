"""Chat `messages` records, as OpenAI's and Hugging Face's fine-tuning files hold them."""

from pathlib import Path
from typing import Any

from runkit.errors import UserError, naming
from skipnet.lm.tasks.task import Example
from skipnet.tables import read_records
from skipnet.transformer.loading.chat import Message, checked_messages, text_of

ROLES = ("system", "developer", "user", "assistant", "tool")


def has_messages(record: Any) -> bool:
    return isinstance(record, dict) and "messages" in record


def messages_of(where: str, record: Any) -> list[Message]:
    """The conversation in one of `read_records`' objects. A bad one is a `UserError`."""
    if not has_messages(record) or not isinstance(record["messages"], list):
        raise UserError(
            f'{where}: has no list of messages; give {{"messages": [...]}} on each line'
        )
    with naming(where):
        messages = checked_messages(record["messages"])
    for number, message in enumerate(messages, 1):
        if (role := message["role"]) not in ROLES:
            raise UserError(
                f"{where}: message {number} has the role {role!r}; use {', '.join(ROLES)}"
            )
        if role != "tool" and not (text_of(message).strip() or _calls_tools(message)):
            raise UserError(f"{where}: message {number} is empty; fill it in or remove it")
    return messages


def read_turns(path: Path) -> list[Example]:
    """An example for each of the assistant's answers, whose prompt is all that precedes it."""
    examples = []
    for where, record in read_records(path):
        messages = messages_of(where, record)
        roles = [message["role"] for message in messages]
        # A greeting that comes before the user has spoken answers nothing.
        start = roles.index("user") if "user" in roles else len(roles)
        if "assistant" not in roles[start:]:
            raise UserError(f"{where}: has no 'assistant' message after a 'user' message; add one")
        examples += [
            Example(messages[:index], text_of(message).strip())
            for index, message in enumerate(messages)
            if index > start and _is_learnt(message)
        ]
    return examples


def _is_learnt(message: Message) -> bool:
    wanted = message["role"] == "assistant" and message.get("weight") != 0
    # An answer is plain text, and each chat template spells a tool call in its own way.
    return wanted and not _calls_tools(message)


def _calls_tools(message: Message) -> bool:
    return bool(message.get("tool_calls"))
