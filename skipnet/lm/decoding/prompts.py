"""From a user's text to batches of tokens in a few fixed shapes."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from runkit.errors import UserError
from skipnet.transformer.loading.chat import Message, checked_messages, starting_with, text_of
from skipnet.transformer.loading.tokenizer import Tokenizer

type Text = str | Sequence[Message]
MAX_CHARACTERS_PER_TOKEN = 128
SHORTEST_PROMPT = 8
_MARK = "\ufdd1"


class Prompt(NamedTuple):
    prefix: tuple[int, ...]
    """What precedes the user's own words. It runs every layer, once for all who share it."""
    rest: tuple[int, ...]

    @property
    def length(self) -> int:
        return len(self.prefix) + len(self.rest)

    def check_fits(self, new_tokens: int, window: int) -> None:
        if (room := window - self.length) < new_tokens:
            fix = f"shorten it, or give --max-new-tokens {room}" if room > 0 else "shorten it"
            raise UserError(
                f"the prompt has {self.length:,} tokens, and with {new_tokens:,} new ones is past "
                f"the model's context window of {window:,}; {fix}"
            )


class PromptBatch(NamedTuple):
    prefix: tuple[int, ...]
    tokens: Int[np.ndarray, "rows tokens"]
    lengths: Int[np.ndarray, " rows"]
    """Of what follows the prefix; 0 in a row that only fills the shape."""


def encode_prompt(
    tokenizer: Tokenizer, text: Text, window: int, *, raw: bool = False, instruction: str = ""
) -> Prompt:
    """`instruction` opens the user's first message, and is part of the shared prefix."""
    if raw and not isinstance(text, str):
        raise UserError("messages need the chat template; give a string, or drop raw")
    given = [{"role": "user", "content": text}] if isinstance(text, str) else text
    messages = checked_messages(given)
    # A tool may return nothing, and an assistant may only call one.
    if not messages or not (
        text_of(last := messages[-1]).strip() or last["role"] == "tool" or last.get("tool_calls")
    ):
        raise UserError("the prompt is empty; give some text")
    if (size := sum(len(text_of(m)) for m in messages)) > window * MAX_CHARACTERS_PER_TOKEN:
        raise UserError(
            f"the prompt has {size:,} characters, far past the model's context window of "
            f"{window:,} tokens; shorten it"
        )
    plain = isinstance(text, str) and (raw or not tokenizer.has_chat_template)
    first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)

    def rendered(opening: str) -> str:
        changed = starting_with(opening, messages[first])
        turns = [*messages[:first], changed, *messages[first + 1 :]]
        return text_of(changed) if plain else tokenizer.chat(turns)

    whole = tokenizer.encode(rendered(instruction), framed=plain)
    opening = tokenizer.encode(rendered(instruction + _MARK).partition(_MARK)[0], framed=plain)
    # A token can span the boundary, and then belongs to the user's words.
    shared = len(list(itertools.takewhile(bool, map(operator.eq, whole[:-1], opening))))
    return Prompt(tuple(whole[:shared]), tuple(whole[shared:]))


def bucket(size: int, smallest_step: int) -> int:
    """Round up to one of four sizes per doubling, which bounds both padding and compilation."""
    step = max(smallest_step, 2 ** (size - 1).bit_length() // 8)
    return -(-size // step) * step


def batch_of(prompts: Sequence[Prompt], rows: int | None = None) -> PromptBatch:
    lengths = np.zeros(rows or len(prompts), np.int32)
    lengths[: len(prompts)] = [len(prompt.rest) for prompt in prompts]
    tokens = np.zeros((len(lengths), bucket(int(lengths.max()), SHORTEST_PROMPT)), np.int32)
    for row, prompt in zip(tokens, prompts, strict=False):
        row[: len(prompt.rest)] = prompt.rest
    return PromptBatch(prompts[0].prefix, tokens, lengths)


def by_length(prompts: Sequence[Prompt]) -> list[int]:
    """Their indices, with those of one prefix together."""
    return sorted(range(len(prompts)), key=lambda i: (prompts[i].prefix, len(prompts[i].rest)))


def batches(prompts: Sequence[Prompt], size: int) -> Iterator[tuple[list[int], PromptBatch]]:
    """Prompts of one prefix and of similar length, with their indices."""
    for _, sharing in itertools.groupby(by_length(prompts), key=lambda i: prompts[i].prefix):
        group = list(sharing)
        rows = min(size, bucket(len(group), 1))
        for start in range(0, len(group), size):
            indices = group[start : start + size]
            yield indices, batch_of([prompts[i] for i in indices], rows)
