"""The `logprobs` of a completion, with which evaluation harnesses score a text."""

import itertools
from collections.abc import Sequence
from typing import TypedDict

from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.decoding.results import Generation
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.runs.scoring import AfterPrompt, TokenScore, token_scores
from skipnet.transformer.loading.tokenizer import Detokenizer, Tokenizer


class Logprobs(TypedDict):
    """An entry for each token. Nothing predicts a prompt's first token, so it has None."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


def logprobs_of(
    model: LanguageModel, prompt: Prompt, generation: Generation | None, top: int, echo: bool
) -> Logprobs:
    """Of the new tokens, as decoding predicted them; or with `echo`, of the whole text.

    With `echo` each token decides for itself which layers it skips, as in `perplexity`. In
    decoding a prompt's last token decides for all, which would let a token see its future.
    """
    engine, policy = model.engine, model.policy
    tokens = [*prompt.prefix, *prompt.rest, *(generation.token_ids if generation else [])]
    if generation and not echo:
        policy = AfterPrompt(prompt, generation.skipped, policy)
    scores = [None, *(token_scores(engine, tokens, policy, top) if len(tokens) > 1 else [])]
    start = 0 if echo else prompt.length
    tokens, scores = tokens[start:], scores[start:]
    pieces = _pieces(model.tokenizer, tokens)

    def alternatives(token: int, piece: str, score: TokenScore) -> dict[str, float]:
        found = score.likeliest | {token: score.log_probability}
        # Parts of different characters print alike, and the likeliest of them must remain.
        return {
            piece if other == token else model.tokenizer.decode([other]): found[other]
            for other in sorted(found, key=found.__getitem__)
        }

    return Logprobs(
        tokens=pieces,
        token_logprobs=[score.log_probability if score else None for score in scores],
        top_logprobs=[
            alternatives(token, piece, score) if score else None
            for token, piece, score in zip(tokens, pieces, scores, strict=True)
        ],
        text_offset=[0, *itertools.accumulate(map(len, pieces[:-1]))],
    )


def _pieces(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """The text that each token adds. A character that spans tokens belongs to the last of them."""
    detokenizer = Detokenizer(tokenizer)
    *pieces, last = map(detokenizer.push, tokens)
    return [*pieces, last + detokenizer.rest()]
