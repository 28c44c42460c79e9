"""Lexical features: the words, tokens and lengths of essays, which need no network."""

import itertools
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float
from scipy import sparse

from skipnet.transformer.loading.tokenizer import Tokenizer

REPEAT_WORDS = 8
"""A run of this many words that has been written already is a repeat."""
WORDS, RATES, WORD_LENGTH = 3, slice(7, 10), 10
"""Places among the surface measures. The rates are of commas, long words and capitals."""
_WORD = re.compile(r"[^\W_]+(?:['\u2019][^\W_]+)?")
_SENTENCE_END = re.compile(r"[.!?][\"'\u201d\u2019)]*\s+|\n\s*\n\s*")


@dataclass(frozen=True)
class LexicalFeatures:
    """Of the essays without their repeats, so that repeating gains nothing."""

    texts: np.ndarray
    tokens: np.ndarray
    """An array of ids for each essay, from [CLS] to [SEP]."""
    words: np.ndarray
    """An array of hashes for each essay."""
    repeated: Float[np.ndarray, " essays"]
    """The share of the words that was removed."""
    surface: Float[np.ndarray, "essays measures"]
    occurs: sparse.csr_array
    """1 where an essay uses a token."""

    @classmethod
    def of(cls, texts: Sequence[str] | np.ndarray, tokenizer: Tokenizer) -> Self:
        kept, hashes, repeated, surface = [], [], [], []
        for written in texts:
            text, words, share = without_repeats(written)
            kept.append(text)
            hashes.append(hashes_of(words))
            repeated.append(share)
            surface.append(_surface(text, words))
        tokens = tokenizer.encode_many(kept)
        used = [np.unique(ids[1:-1]) for ids in tokens]
        starts = np.cumsum([0, *map(len, used)])
        occurs = sparse.csr_array(
            (np.ones(starts[-1], np.float32), np.concatenate(used), starts),
            shape=(len(kept), len(tokenizer.vocabulary)),
        )
        ragged = (np.fromiter(arrays, object, len(kept)) for arrays in (kept, tokens, hashes))
        return cls(*ragged, np.array(repeated), np.array(surface), occurs)  # type: ignore[call-arg]

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(words) for words in self.words])

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(**{name: x[rows] for name, x in vars(self).items()})

    def replaced(self, rows: np.ndarray, texts: Sequence[str], tokenizer: Tokenizer) -> Self:
        """With other texts in those rows."""
        if not len(rows):
            return self
        new, order = vars(LexicalFeatures.of(texts, tokenizer)), np.arange(len(self.texts))
        order[rows] = len(order) + np.arange(len(rows))
        joined = {
            name: (sparse.vstack if sparse.issparse(x) else np.concatenate)([x, new[name]])
            for name, x in vars(self).items()
        }
        return type(self)(**joined).take(order)


def words_of(text: str) -> list[str]:
    return [word.casefold().replace("\u2019", "'") for word in _WORD.findall(text)]


def hashes_of(words: Sequence[str]) -> np.ndarray:
    return np.fromiter((zlib.crc32(word.encode()) for word in words), np.uint32)


def sentences_of(text: str) -> list[str]:
    """At least one sentence. Joined together, they are the text."""
    ends = (match.end() for match in _SENTENCE_END.finditer(text) if match.end() < len(text))
    return [text[start:end] for start, end in itertools.pairwise([0, *ends, len(text)])]


def without_words(text: str, removed: np.ndarray) -> str:
    """The text less the marked words, each with the punctuation that follows it."""
    if not removed.any():
        return text
    edges = [0, *(match.start() for match in _WORD.finditer(text)), len(text)]
    del edges[1]
    return "".join(text[edges[i] : edges[i + 1]] for i in np.flatnonzero(~removed))


def without_repeats(text: str) -> tuple[str, list[str], float]:
    """The text, its words, and the share of the words that was removed."""
    words = words_of(text)
    size = max(1, min(REPEAT_WORDS, len(words) // 2))
    runs = list(zip(*(words[start:] for start in range(size)), strict=False))
    if len(set(runs)) == len(runs):
        return text, words, 0.0
    first: dict[tuple[str, ...], int] = {}
    repeats = np.zeros(len(words), bool)
    for start, run in enumerate(runs):
        if first.setdefault(run, start) < start:
            repeats[start : start + size] = True
    kept = [words[i] for i in np.flatnonzero(~repeats)]
    return without_words(text, repeats), kept, float(repeats.mean())


def _surface(text: str, words: list[str]) -> np.ndarray:
    """A mean over tokens cannot see how many there are."""
    different, letters = set(words), sum(map(len, words))
    sizes = 1 + np.array([len(words), len(different), len(re.findall(r"[.!?]+", text))])
    counts = [
        letters,
        text.count(","),
        sum(len(word) > 6 for word in different),
        len(re.findall(r"[.!?]\s+[A-Z]", text)),
    ]
    return np.concatenate([np.log(sizes), np.sqrt([*sizes, *counts]), [letters / sizes[0]]])
