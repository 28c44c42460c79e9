"""A file of prompts: one to a line, or JSON records with `prompt` or `messages`."""

from pathlib import Path

from runkit.errors import UserError
from skipnet.lm.tasks.conversations import has_messages, messages_of
from skipnet.tables import JSON_SUFFIXES, read_records, read_utf8, row_of
from skipnet.transformer.loading.chat import Message


def read_prompts(path: Path) -> list[tuple[str, str | list[Message]]]:
    """Each prompt, after its file and line. The file's extension decides how it is read."""
    prompts: list[tuple[str, str | list[Message]]]
    if path.suffix.lower() in JSON_SUFFIXES:
        prompts = [(where, _prompt_of(where, record)) for where, record in read_records(path)]
    else:
        lines = enumerate(read_utf8(path).split("\n"), 1)
        prompts = [(f"{path}, line {number}", line) for number, line in lines if line.strip()]
    if not prompts:
        raise UserError(f"{path}: holds no prompts; write one on each line")
    return prompts


def _prompt_of(where: str, record: object) -> str | list[Message]:
    if not has_messages(record):
        return row_of(where, record, ["prompt"]).cells["prompt"]
    messages = messages_of(where, record)
    if messages and messages[-1]["role"] == "assistant":
        raise UserError(f"{where}: ends with the assistant's answer; remove that message")
    return messages
