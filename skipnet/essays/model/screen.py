"""Finds the essays that a person should read, because no score for them can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import sparse

from skipnet.essays.model.wording import Wording

MOST_REPEATED = 0.25
LONGEST = 1.5
"""Times the prompt's longest training essay."""

BUCKETS = 2**21
FLUENT_ESSAY, FLUENT_STRETCH, STRETCH_WORDS = 0.05, -0.1, 100
"""At 0, neighbouring words are no more familiar than words paired by chance."""

TOPIC_SHARE = 0.2
OFF_TOPIC_RATE, RIVAL_RATE = 0.01, 0.005
"""The shares of a prompt's own essays that each test may flag."""


@dataclass(frozen=True)
class Screen:
    """Counts of words and tokens in the training essays. It holds none of their text."""

    word_counts: np.ndarray
    pair_counts: np.ndarray
    usual: Float[np.ndarray, " vocabulary"]
    """Each whole word's frequency in ordinary English; 0 for other tokens."""
    topics: Float[np.ndarray, "prompts vocabulary"]
    """How many of a prompt's essays use each whole word."""
    least_fit: Float[np.ndarray, " prompts"]
    least_lead: Float[np.ndarray, " prompts"]
    """Of the fit to an essay's own prompt, over its best fit to another."""
    most_words: Float[np.ndarray, " prompts"]

    @classmethod
    def fit(cls, wording: Wording, prompts: np.ndarray, vocabulary: Sequence[str]) -> "Screen":
        """`prompts` are numbered from 0."""
        word_counts, pair_counts = (
            np.bincount(np.concatenate(keys) % BUCKETS, minlength=BUCKETS).astype(np.float32)
            for keys in (list(wording.words), [_pairs(words) for words in wording.words])
        )
        # A WordPiece vocabulary is in order of frequency, so Zipf's law gives the frequencies.
        whole = np.array([len(token) > 1 and token.isalpha() for token in vocabulary])
        usual = whole / (10 + np.cumsum(whole))
        usual /= usual.sum()
        members = [np.flatnonzero(prompts == prompt) for prompt in range(prompts.max() + 1)]
        topics = np.array([wording.pieces[rows].sum(0) * whole for rows in members], np.float32)
        used = _whole_words(wording, usual)
        rivals = _own_and_rival(_fits(used, topics, usual), prompts)[1]
        limits = []
        for rows, counts in zip(members, topics, strict=True):
            # Leaving each essay out of the counts makes it as new as those that will be scored.
            own = _fits(used[rows], np.maximum(counts - 1, 0)[None], usual, counts.sum())[:, 0]
            lead = np.minimum(own - rivals[rows], 0)
            # A few essays say little about the tail.
            least_fit = np.quantile(own, OFF_TOPIC_RATE) - own.std() * 10 / len(rows)
            least_lead = np.quantile(lead, RIVAL_RATE)
            limits.append((least_fit, least_lead, LONGEST * wording.lengths[rows].max()))
        return cls(word_counts, pair_counts, usual, topics, *np.transpose(limits))

    def reasons(self, wording: Wording, prompts: np.ndarray) -> np.ndarray:
        """Why each essay needs review, or "". A prompt that was not seen is numbered -1."""
        fits = _fits(_whole_words(wording, self.usual), self.topics, self.usual)
        own, rival = _own_and_rival(fits, prompts)
        strays = (own < self.least_fit[prompts]) | (own - rival < self.least_lead[prompts])
        total = self.word_counts.sum()
        tests = {
            "empty": wording.lengths == 0,
            "repeated": wording.repeated > MOST_REPEATED,
            "gibberish": np.array([not self._fluent(words, total) for words in wording.words]),
            "off prompt": (prompts >= 0) & strays,
            "too long": (prompts >= 0) & (wording.lengths > self.most_words[prompts]),
        }
        return np.select(list(tests.values()), list(tests), "")

    def _fluent(self, words: np.ndarray, total: float) -> bool:
        counts = self.word_counts[words % BUCKETS]
        by_chance = counts[:-1] * counts[1:] / total
        familiarity = np.log((self.pair_counts[_pairs(words) % BUCKETS] + 0.3) / (by_chance + 0.3))
        sums = np.cumsum(familiarity)
        stretches = (sums[STRETCH_WORDS:] - sums[:-STRETCH_WORDS]) / STRETCH_WORDS
        worst = stretches.min(initial=0)
        return len(sums) > 0 and sums[-1] / len(sums) > FLUENT_ESSAY and worst > FLUENT_STRETCH


def _pairs(words: np.ndarray) -> np.ndarray:
    return words[:-1].astype(np.int64) * 1_000_003 + words[1:]


def _whole_words(wording: Wording, usual: np.ndarray) -> sparse.csr_array:
    return wording.pieces @ sparse.diags_array((usual > 0).astype(np.float32))


def _fits(
    used: sparse.csr_array, topics: np.ndarray, usual: np.ndarray, total: float | None = None
) -> Float[np.ndarray, "essays prompts"]:
    """How much likelier an essay's words are with the prompt's mixed into ordinary English."""
    shares = topics / np.maximum(total or topics.sum(1, keepdims=True), 1)
    gains = np.log(1 - TOPIC_SHARE + TOPIC_SHARE * shares / np.maximum(usual, 1e-12))
    # A long essay uses up the prompt's own words, so the sum grows more slowly than the length.
    return (used @ gains.T) / (used.sum(1)[:, None] + 3) ** 0.85


def _own_and_rival(fits: np.ndarray, prompts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_own = prompts[:, None] == np.arange(fits.shape[1])
    return (fits * is_own).sum(1), np.where(is_own, -np.inf, fits).max(1)
