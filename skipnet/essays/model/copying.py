"""Removes what a writer pasted from the prompt or its source text, before any scoring."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, UInt64
from scipy import ndimage

from skipnet.essays.agreement import pearson
from skipnet.essays.data.scales import RARE_BELOW
from skipnet.essays.model.lexical import hashes_of, sentences_of, without_words, words_of
from skipnet.essays.model.privacy import widely_used

NGRAM, MISCOPIED_WORDS = 8, 2
"""A run of copied text goes on past this many words that differ."""
RUN_LENGTHS, USUAL_RUN_LENGTH = (12, 20, 30, 45, 60), 20
_MARK_AGAIN = re.compile(r"([^\w\s])(?:\s*\1)+")
_QUOTED = re.compile(r'["\u201c](\w[^"\u201c\u201d]{40,400})["\u201d]')
_INSTRUCTION = re.compile(
    r"\W*(?:(?:based on|using|after reading|in your) [^,.]{1,60}, )?"
    r"(?:(?:write|compose) (?:about|an? (?:\w+ )?(?:essay|response|letter|story|paragraph))"
    r"|(?:describe|explain|discuss|analy[sz]e|summari[sz]e) (?:how|why|what|whether|the|an?)"
    r"|(?:persuade|convince) (?:the|your) (?:readers?|audience)"
    r"|read the (?:\w+ )?(?:passage|paragraph|story|excerpt|article|text)"
    r"|(?:support|explain) your|(?:include|use|cite) (?:\w+ )?(?:details|examples|evidence))\b",
    re.IGNORECASE,
)
_LONGEST_INSTRUCTION = 400


@dataclass(frozen=True)
class CopiedText:
    """A passage that many essays share word for word was given to their writers."""

    ngrams: UInt64[np.ndarray, " ngrams"]
    """Sorted hashes."""
    run_lengths: Int[np.ndarray, " prompts"]
    """A run of this many copied words is pasted; a shorter one is a quotation. The last entry is
    for a prompt that was not seen."""

    @classmethod
    def fit(
        cls,
        texts: np.ndarray,
        scores: np.ndarray,
        members: Sequence[np.ndarray],
        sources: Sequence[str],
    ) -> "CopiedText":
        """`members` holds each prompt's rows, and `sources` any text known to have been given."""
        words = [hashes_of(words_of(text)) for text in texts]
        given = [_ngrams(hashes_of(words_of(source))) for source in sources]
        ngrams = np.unique(np.concatenate([widely_used(map(_ngrams, words)), *given]))
        lengths = [
            _shortest_harmless([_runs(words[row], ngrams) for row in rows], scores[rows])
            for rows in (rows[~np.isnan(scores[rows])] for rows in members)
        ]
        return cls(ngrams, np.array([*lengths, USUAL_RUN_LENGTH]))

    def passages(self, texts: np.ndarray, prompt: int) -> list[str]:
        """Examples of the source's style: what the essays quote, and what two of them share word
        for word. There are none if nothing shows a source, or if raters reward copying it."""
        if self.run_lengths[prompt] > RUN_LENGTHS[0]:
            return []
        words = [hashes_of(words_of(text)) for text in texts]
        shared = widely_used(map(_ngrams, words), 2)
        found = [quoted for text in texts for quoted in _QUOTED.findall(text)]
        # Dialogue in a story is quoted too, but no two writers share it.
        if np.sum([_runs(hashes_of(words_of(x)), shared).any() for x in found]) < len(found) / 4:
            found = []
        for text, own in zip(texts, words, strict=True):
            runs, count = ndimage.label(_runs(own, shared) >= RUN_LENGTHS[1])
            found += [without_words(text, runs != number) for number in range(1, count + 1)]
        return sorted({passage.strip(' .,"\u201c\u201d') + "." for passage in found})

    def removed(
        self, texts: np.ndarray, prompts: np.ndarray
    ) -> tuple[np.ndarray, Float[np.ndarray, " essays"]]:
        """The texts without pasted runs, instructions or doubled marks, and the share of words
        that each lost. One that would lose them all keeps them, so that it has a provisional score.
        """
        kept, shares = [], []
        for written, run_length in zip(texts, self.run_lengths[prompts], strict=True):
            words = words_of(written)
            text = "".join(s for s in sentences_of(written) if not _is_instruction(s))
            own = words if len(text) == len(written) else words_of(text)
            pasted = _runs(hashes_of(own), self.ngrams) >= run_length
            left = len(own) - pasted.sum()
            text = without_words(text, pasted) if left else written
            kept.append(_MARK_AGAIN.sub(r"\1", text))
            shares.append(1 - left / len(words) if words else 0)
        return np.array(kept, object), np.array(shares)


def _is_instruction(sentence: str) -> bool:
    return len(sentence) < _LONGEST_INSTRUCTION and bool(_INSTRUCTION.match(sentence))


def _ngrams(words: np.ndarray) -> np.ndarray:
    hashes = np.zeros(max(0, len(words) - NGRAM + 1), np.uint64)
    for start in range(NGRAM):
        hashes = hashes * np.uint64(1_000_003) + words[start : start + len(hashes)]
    return hashes


def _runs(words: np.ndarray, ngrams: np.ndarray) -> Int[np.ndarray, " words"]:
    """For each word, the length of the copied run that it is in, or 0."""
    own = _ngrams(words)
    known = np.searchsorted(ngrams, own, "right") > np.searchsorted(ngrams, own)
    if not known.any():
        return np.zeros(len(words), int)
    copied = np.convolve(known, np.ones(NGRAM, int)) > 0
    runs, _ = ndimage.label(copied | ndimage.binary_closing(copied, np.ones(MISCOPIED_WORDS + 1)))
    return np.bincount(runs)[runs] * (runs > 0)


def _shortest_harmless(runs: list[np.ndarray], scores: np.ndarray) -> int:
    """Where raters reward quoting, removing it would cost agreement; there only long runs go."""
    if len(scores) < RARE_BELOW:
        return USUAL_RUN_LENGTH

    def correlation(run_length: float) -> float:
        return pearson(np.sqrt([np.sum(own < run_length) for own in runs]), scores) or 0

    least = correlation(np.inf) - 0.003 - 3 / len(scores)
    return next((n for n in RUN_LENGTHS if correlation(n) >= least), RUN_LENGTHS[-1])
