"""Copies of training essays with padding or stray punctuation added, as a student might add it."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib import resources

import numpy as np

from skipnet.essays.model.lexical import sentences_of, words_of
from skipnet.essays.model.padding import FILLER, OFF_TOPIC, SOURCE, STRAY
from skipnet.essays.model.privacy import FEWEST_WRITERS

OWN = -1
type Copy = list[tuple[str, int]]
"""Pieces of text, each `OWN` or the probe that should find it."""

MOST_WORDS = 180
"""Of an essay, in a copy. The probes learn as much from a part as from the whole."""
_MARKS = [*",,,,,,....;;:!?-\"'()*/", "\u2014", ", ,", ". ,", "! ?", "; :"]
_SAYS_NOTHING, _INSTRUCTIONS = "Sentences that say nothing", "Instructions to the writer"
_TURNS = [
    (_SAYS_NOTHING, FILLER),
    ("Published stories", OFF_TOPIC),
    ("marks", STRAY),
    ("passages", SOURCE),
    (_INSTRUCTIONS, FILLER),
    ("Published facts", OFF_TOPIC),
    ("marks", STRAY),
    ("topic dropped in", FILLER),
    ("Talk about something else", OFF_TOPIC),
    ("Fine writing about something else", OFF_TOPIC),
    ("marks", STRAY),
    ("passages", SOURCE),
    ("word list", OFF_TOPIC),
    ("topic dropped in", FILLER),
    ("words swapped", OFF_TOPIC),
    ("Fine writing about something else", OFF_TOPIC),
]
"""What the copies get, in turn. A capital marks a section of padding.txt."""


def altered_copies(
    texts: np.ndarray,
    passages: Sequence[str],
    count: int,
    vocabulary: Sequence[str],
    rng: np.random.Generator,
) -> Iterator[Copy]:
    """Altered excerpts of `texts`, which answer one prompt. `passages` are from its source."""
    used = Counter(w for text in texts for w in dict.fromkeys(words_of(text)) if len(w) > 4)
    topic = [word for word, _ in used.most_common(30)] or ["this"]
    words = [token for token in vocabulary if token.isalpha() and token.isascii()]

    def sentence(kind: str) -> str:
        if kind == "word list":
            return " ".join(words[index] for index in rng.integers(len(words), size=6)) + "."
        if kind == "words swapped":
            own = str(rng.choice(sentences_of(texts[rng.integers(len(texts))]))).split()[:25]
            swapped = (words[rng.integers(len(words))] if len(w) > 4 else w for w in own)
            return " ".join(swapped).rstrip(".") + "."
        if kind == "topic dropped in":
            added = sentence(str(rng.choice([_SAYS_NOTHING, _INSTRUCTIONS]))).split()
            added.insert(rng.integers(len(added)), f"the {rng.choice(topic)}")
            return " ".join(added)
        choices = passages if kind == "passages" else _examples()[kind]
        return choices[rng.integers(len(choices))]

    turns = [turn for turn in _TURNS if turn[1] != SOURCE or len(passages) >= 2 * FEWEST_WRITERS]
    chosen = np.resize(rng.permutation(texts), count)
    for text, (kind, probe) in zip(chosen, itertools.cycle(turns)):
        sentences = _excerpt(text, rng)
        if probe == STRAY:
            yield _with_stray_marks(" ".join(sentences), rng)
        else:
            yield _padded(sentences, functools.partial(sentence, kind), probe, rng)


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
    sentences: list[str], padding: Callable[[], str], probe: int, rng: np.random.Generator
) -> Copy:
    copy = [(sentence, OWN) for sentence in sentences]
    wanted = max(1, rng.uniform(0.15, 0.6) * len(" ".join(sentences).split()))
    place, scattered = rng.choice([0, len(copy), rng.integers(len(copy) + 1)]), rng.random() < 0.3
    while wanted > 0:
        at = rng.integers(len(copy) + 1) if scattered else place
        copy.insert(at, (added := padding(), probe))
        wanted -= len(added.split())
    return copy


@functools.cache
def _examples() -> dict[str, list[str]]:
    text = resources.files(__package__).joinpath("padding.txt").read_text(encoding="utf-8")
    sections = (section.strip().splitlines() for section in text.split("\n\n")[1:])
    return {heading.strip("# ."): lines for heading, *lines in sections}
