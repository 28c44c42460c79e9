"""The part of the training data on which settings are chosen."""

import random
from collections.abc import Sequence

from runkit.errors import UserError
from skipnet.lm.tasks.task import Example, Task
from skipnet.transformer.loading.chat import text_of

FEWEST_EXAMPLES = 10


def hold_out(
    task: Task, examples: Sequence[Example], count: int, seed: int
) -> tuple[list[Example], list[Example]]:
    """Shuffled examples to train on, and up to a fifth of them whose text is not among those."""
    shuffled = random.Random(seed).sample(examples, len(examples))
    distinct = list({_words(example): example for example in shuffled}.values())
    if len(distinct) < FEWEST_EXAMPLES:
        raise UserError(
            f"{task.name}: has {len(distinct)} distinct examples; give {FEWEST_EXAMPLES} or more"
        )
    count = min(count, len(distinct) // 5)
    if task.name == "sst2":
        held = _whole_sentences(distinct, count)
        barred = {phrase for example in held for phrase in _phrases(_words(example))}
    else:
        held = distinct[:count]
        barred = set(map(_words, held))
    return [example for example in shuffled if _words(example) not in barred], held


def _whole_sentences(examples: list[Example], count: int) -> list[Example]:
    """SST-2's rows are phrases of each other. A sentence is a row that occurs inside no other."""
    lines = [f" {' '.join(_words(example))} " for example in examples]
    corpus, held = "\n".join(lines), []
    # Unfinished phrases of sentences that the file lacks are the last resort.
    for line, example in sorted(
        zip(lines, examples, strict=True), key=lambda pair: pair[0][-2] not in ".!?"
    ):
        if corpus.count(line) == 1:
            held.append(example)
            if len(held) == count:
                break
    return held


def _words(example: Example) -> tuple[str, ...]:
    text = example.text if isinstance(example.text, str) else " ".join(map(text_of, example.text))
    return tuple(text.casefold().split())


def _phrases(words: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [words[start:end] for end in range(len(words) + 1) for start in range(end)]
