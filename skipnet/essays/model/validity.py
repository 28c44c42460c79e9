"""Validity checks: they flag the essays whose score cannot be trusted, for a person to read."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from scipy import sparse

from skipnet.essays.data.scales import RARE_BELOW
from skipnet.essays.model.lexical import LexicalFeatures
from skipnet.essays.model.privacy import FEWEST_WRITERS, suppressed, widely_used

MOST_REPEATED, MOST_COPIED, MOST_PADDED, MOST_STRAY = 0.25, 0.8, 0.7, 0.08
"""Shares of an essay."""
SHORT_WORDS = 40
"""An essay under this length that says nothing is weak, and not padded."""
LONGEST = 1.5
"""Times the prompt's longest training essay."""

BUCKETS = 2**21
FLUENT_ESSAY, FLUENT_STRETCH, STRETCH_WORDS = -0.02, -0.05, 100
"""At 0, neighbouring words are no more familiar than words paired by chance."""
KNOWN_WORDS = 0.2
"""The least share of an essay's words that are stored."""
SMOOTHING = FEWEST_WRITERS - 1
"""Added to a pair's count, since one that is not stored may have occurred this often."""
CALIBRATED_BELOW, FOLDS = 100, 5
_FORMAT_1_FLUENCY = 0.3, 0.05, -0.1, -1

TOPIC_SHARE = 0.2
OFF_TOPIC_RATE, RIVAL_RATE = 0.01, 0.005
"""The shares of a prompt's own essays that each test may flag."""


@dataclass(frozen=True)
class ValidityChecks:
    """Counts of words and tokens in the training essays, without those that only a few use."""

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
    fluency: Float[np.ndarray, " 4"] = field(default_factory=lambda: np.array(_FORMAT_1_FLUENCY))
    """The smoothing, and the least of each of `_fluency`'s measures."""

    @classmethod
    def fit(
        cls, lexical: LexicalFeatures, members: Sequence[np.ndarray], vocabulary: Sequence[str]
    ) -> "ValidityChecks":
        """`members` holds each prompt's rows."""
        # A WordPiece vocabulary is in order of frequency, so Zipf's law gives the frequencies.
        whole = np.array([len(token) > 1 and token.isalpha() for token in vocabulary])
        usual = whole / (10 + np.cumsum(whole))
        usual /= usual.sum()
        used, limits = _whole_words(lexical, usual), []
        counts = np.array([lexical.occurs[rows].sum(0) * whole for rows in members], np.float32)
        topics = suppressed(counts) * np.array([[len(rows) >= RARE_BELOW] for rows in members])
        fits = _fits(used, topics, usual)
        for prompt, rows in enumerate(members):
            if len(rows) < RARE_BELOW:
                limits.append((-np.inf, -np.inf, LONGEST * lexical.lengths.max()))
                continue
            # Leaving each essay out of the counts makes it as new as those that will be scored.
            others = suppressed(counts[prompt] - 1)[None]
            own = _fits(used[rows], others, usual, topics[prompt].sum())[:, 0]
            lead = np.minimum(own - _own_and_rival(fits[rows], np.full(len(rows), prompt))[1], 0)
            # A few essays say little about the tail.
            slack = own.std() * 30 / len(rows)
            rate = OFF_TOPIC_RATE * min(1, len(rows) / 500)
            least = np.quantile(own, rate) - slack, np.quantile(lead, RIVAL_RATE) - slack
            limits.append((*least, LONGEST * lexical.lengths[rows].max()))
        fluency = np.array([SMOOTHING, *_least_fluency(lexical.words)])
        word_counts, pair_counts = _counts(lexical.words)
        fit, leads, lengths = np.transpose(limits)
        return cls(word_counts, pair_counts, usual, topics, fit, leads, lengths, fluency)

    def reasons(
        self,
        lexical: LexicalFeatures,
        prompts: np.ndarray,
        copied: np.ndarray | float = 0,
        padded: np.ndarray | float = 0,
        stray: np.ndarray | float = 0,
    ) -> np.ndarray:
        """Why each essay needs review, or "". A prompt that was not seen is numbered -1.

        `copied`, `padded` and `stray` are the shares of each essay that were found to be so.
        """
        fits = _fits(_whole_words(lexical, self.usual), self.topics, self.usual)
        own, rival = _own_and_rival(fits, prompts)
        strays = (own < self.least_fit[prompts]) | (own - rival < self.least_lead[prompts])
        smoothing, *least = self.fluency
        fluency = _fluency(lexical.words, self.word_counts, self.pair_counts, smoothing)
        tests = {
            "empty": lexical.lengths == 0,
            "repeated": lexical.repeated > MOST_REPEATED,
            "gibberish": (fluency <= least).any(1),
            "off prompt": (prompts >= 0) & strays,
            "too long": (prompts >= 0) & (lexical.lengths > self.most_words[prompts]),
            "copied": copied > MOST_COPIED,
            "stray punctuation": stray > MOST_STRAY,
            "padded": (padded > MOST_PADDED) & (lexical.lengths >= SHORT_WORDS),
        }
        return np.select(np.broadcast_arrays(*tests.values()), list(tests), "")


def _counts(essays: np.ndarray) -> list[np.ndarray]:
    """Of words and of pairs, in buckets."""
    counts = []
    for keys in (list(essays), [_pairs(words) for words in essays]):
        found = np.concatenate(keys)
        found = found[np.isin(found, widely_used(keys))]
        counts.append(np.bincount(found % BUCKETS, minlength=BUCKETS).astype(np.float32))
    return counts


def _fluency(
    essays: np.ndarray, word_counts: np.ndarray, pair_counts: np.ndarray, smoothing: float
) -> Float[np.ndarray, "essays 3"]:
    """The mean over each essay's pairs of words and over its worst stretch, and the share of its
    words that are known."""
    total, found = max(word_counts.sum(), 1), []
    for words in essays:
        counts = word_counts[words % BUCKETS]
        by_chance = counts[:-1] * counts[1:] / total
        sums = np.log((pair_counts[_pairs(words) % BUCKETS] + smoothing) / (by_chance + smoothing))
        sums = sums.cumsum()
        stretches = (sums[STRETCH_WORDS:] - sums[:-STRETCH_WORDS]) / STRETCH_WORDS
        mean = sums[-1] / len(sums) if len(sums) else 0
        found.append((mean, stretches.min(initial=0), np.sum(counts > 0) / max(len(words), 1)))
    return np.array(found)


def _least_fluency(essays: np.ndarray) -> np.ndarray:
    """Few essays make few pairs familiar, so there the limits give way to held-out essays."""
    least = np.array([FLUENT_ESSAY, FLUENT_STRETCH, KNOWN_WORDS])
    if len(essays) < CALIBRATED_BELOW:
        folds = np.arange(len(essays)) % FOLDS
        for fold in np.unique(folds):
            found = _fluency(essays[folds == fold], *_counts(essays[folds != fold]), SMOOTHING)  # type: ignore[call-arg]
            least = np.minimum(least, found.min(0) - 0.01)
    return least


def _pairs(words: np.ndarray) -> np.ndarray:
    return words[:-1].astype(np.int64) * 1_000_003 + words[1:]


def _whole_words(lexical: LexicalFeatures, usual: np.ndarray) -> sparse.csr_array:
    return lexical.occurs @ sparse.diags_array((usual > 0).astype(np.float32))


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
