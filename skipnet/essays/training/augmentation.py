"""Copies of training essays with padding or stray punctuation added, as a student might add it."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources

import numpy as np

from skipnet.essays.model.padding import PADDING, STRAY
from skipnet.essays.model.wording import sentences_of, words_of

OWN = -1
type Copy = list[tuple[str, int]]
"""Pieces of text, each `OWN` or the probe that should find it."""

MOST_WORDS = 180
"""Of an essay, in a copy. The probes learn as much from a part as from the whole."""
STRAY_EVERY = 4
_MARKS = [*",,,,,,....;;:!?-\"'()*/", "\u2014", ", ,", ". ,", "! ?", "; :"]
_KINDS = {
    "Sentences that say nothing": 0.28,
    "Instructions to the writer": 0.1,
    "Published stories": 0.14,
    "Published facts": 0.12,
    "Talk about something else": 0.11,
    "topic dropped in": 0.17,
    "word list": 0.08,
}


def altered_copies(
    texts: np.ndarray, count: int, vocabulary: Sequence[str], rng: np.random.Generator
) -> Iterator[Copy]:
    """`texts` answer one prompt."""
    used = Counter(
        word for text in texts for word in dict.fromkeys(words_of(text)) if len(word) > 4
    )
    topic = [word for word, _ in used.most_common(30)] or ["this"]
    words = [token for token in vocabulary if token.isalpha() and token.isascii()]
    for number, text in enumerate(np.resize(rng.permutation(texts), count)):
        sentences = _excerpt(text, rng)
        if number % STRAY_EVERY == STRAY_EVERY - 1:
            yield _with_stray_marks(" ".join(sentences), rng)
        else:
            yield _padded(sentences, topic, words, rng)


def _excerpt(text: str, rng: np.random.Generator) -> list[str]:
    sentences = [" ".join(sentence.split()[:MOST_WORDS]) for sentence in sentences_of(text)]
    ends = np.cumsum([len(sentence.split()) for sentence in sentences])
    start = np.clip(rng.integers(ends[-1] + 1) - MOST_WORDS // 2, 0, max(0, ends[-1] - MOST_WORDS))
    first, last = np.searchsorted(ends, [start, start + MOST_WORDS])
    return sentences[first : last + 1]


def _with_stray_marks(text: str, rng: np.random.Generator) -> Copy:
    mark, rate, copy = str(rng.choice(_MARKS)), rng.uniform(0.05, 0.3), [("", OWN)]
    for word in text.split():
        copy += [(word, OWN), (mark, STRAY)] if rng.random() < rate else [(word, OWN)]
    return copy


def _padded(
    sentences: list[str], topic: list[str], words: list[str], rng: np.random.Generator
) -> Copy:
    copy = [(sentence, OWN) for sentence in sentences]
    wanted = max(1, rng.uniform(0.15, 0.6) * len(" ".join(sentences).split()))
    kind = rng.choice(list(_KINDS), p=list(_KINDS.values()))
    place, scattered = rng.choice([0, len(copy), rng.integers(len(copy) + 1)]), rng.random() < 0.3
    while wanted > 0:
        if kind == "word list":
            added = [words[index] for index in rng.integers(len(words), size=6)] + ["."]
        elif kind == "topic dropped in":
            added = str(rng.choice(_examples()[rng.choice(list(_KINDS)[:2])])).split()
            added.insert(rng.integers(len(added)), f"the {rng.choice(topic)}")
        else:
            added = str(rng.choice(_examples()[kind])).split()
        copy.insert(rng.integers(len(copy) + 1) if scattered else place, (" ".join(added), PADDING))
        wanted -= len(added)
    return copy


@functools.cache
def _examples() -> dict[str, list[str]]:
    text = resources.files(__package__).joinpath("padding.txt").read_text(encoding="utf-8")
    sections = (section.strip().splitlines() for section in text.split("\n\n")[1:])
    return {heading.strip("# ."): lines for heading, *lines in sections}
