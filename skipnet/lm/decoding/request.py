"""One prompt while it is being continued."""

import secrets
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from skipnet.lm.decoding.decode import GeneratedTokens
from skipnet.lm.decoding.prompts import Prompt
from skipnet.lm.decoding.results import Generation
from skipnet.lm.settings import SEEDS, DecodeSettings
from skipnet.transformer.loading.tokenizer import Detokenizer, Tokenizer


class Request:
    """`result` is None until the text has ended."""

    def __init__(
        self,
        prompt: Prompt,
        settings: DecodeSettings,
        stream: int,
        tokenizer: Tokenizer,
        end_tokens: Sequence[int],
    ) -> None:
        self.prompt, self.settings, self.stream = prompt, settings, stream
        self.seed = secrets.randbelow(SEEDS) if settings.seed is None else settings.seed
        self.end_tokens = () if settings.ignore_end else end_tokens
        self.tokens: list[int] = []
        self.result: Generation | None = None
        self._all_end_tokens, self._detokenizer = end_tokens, Detokenizer(tokenizer)
        self._skipped: list[np.ndarray] = []
        self._text, self._shown, self._passes, self._outvoted = "", 0, 0, False

    @property
    def length(self) -> int:
        return self.prompt.length + len(self.tokens)

    @property
    def limit(self) -> int:
        return self.prompt.length + self.settings.max_new_tokens

    def extend(self, generated: GeneratedTokens, row: int, tokens_per_second: float) -> None:
        """Take the row's new tokens, up to one that completes a stop string."""
        self._passes += int(generated.passes[row])
        self._outvoted |= bool(generated.outvoted[row])
        count = generated.counts[row]
        self._skipped.append(np.array(generated.skipped[row, :count]))
        for token in generated.tokens[row, :count].tolist():
            self.tokens.append(token)
            last = token in self.end_tokens or self.length == self.limit
            searched = len(self._text)
            self._text += self._detokenizer.push(token) + (self._detokenizer.rest() if last else "")
            starts = (self._text.find(s, max(0, searched - len(s))) for s in self.settings.stop)
            stop = min((start for start in starts if start >= 0), default=None)
            if last or stop is not None:
                self.result = Generation(
                    text=self._text[:stop],
                    skipped=np.concatenate(self._skipped)[: len(self.tokens)],
                    prompt_tokens=len(self.prompt.rest),
                    token_ids=self.tokens,
                    finished=stop is not None or token in self._all_end_tokens,
                    outvoted=self._outvoted,
                    tokens_per_second=tokens_per_second,
                    passes=self._passes,
                )
                return

    def new_text(self) -> str:
        """What has not been returned yet, less an ending that may yet become a stop string."""
        text = self.result.text if self.result else self._text[: self._settled()]
        fresh, self._shown = text[self._shown :], len(text)
        return fresh

    def _settled(self) -> int:
        starts = range(self._shown, len(self._text))
        stops = self.settings.stop
        undecided = (i for i in starts if any(s.startswith(self._text[i:]) for s in stops))
        return next(undecided, len(self._text))


type FeatureSink = Callable[[Request, Float[np.ndarray, "tokens width"]], None]


class TextStream:
    """Iterating gives the text in pieces, as it is decoded."""

    def __init__(self, request: Request, advance: Callable[[], object]) -> None:
        self._request, self._advance = request, advance

    def __iter__(self) -> Iterator[str]:
        while True:
            if piece := self._request.new_text():
                yield piece
            if self._request.result:
                return
            self._advance()

    def finish(self) -> list[Generation]:
        """Decode to the end, and return the result in a list."""
        while self._request.result is None:
            self._advance()
        return [self._request.result]
