"""The bodies of OpenAI's requests, as far as this server can honour them."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError
from pydantic_core import from_json

from skipnet.lm.serving.errors import ApiError
from skipnet.lm.settings import SEEDS

MAX_LOGPROBS = 20

_WITHOUT_EFFECT = {
    "model",
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "best_of": [1],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "n": [1],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}
"""Parameters that are not supported, with the values at which they ask for nothing."""


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(BaseModel):
    """What both endpoints take. `DecodeSettings` checks the ranges of the sampling parameters."""

    model_config = ConfigDict(strict=True)

    max_tokens: NonNegativeInt | None = None
    temperature: float | None = None
    top_p: float = 1
    top_k: int = 0
    repetition_penalty: float = 1
    stop: str | list[str] = []
    seed: int | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Raises an `ApiError` for a wrong value, or a parameter that would be ignored."""
        try:
            given = from_json(content)
        except ValueError as error:
            raise ApiError(f"the body is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError("the body is not a JSON object; send one")
        given = {name: value for name, value in given.items() if value is not None}
        for name in sorted(given.keys() - cls.model_fields.keys() - _WITHOUT_EFFECT):
            if given[name] not in _NEUTRAL_VALUES.get(name, []):
                message = f"{name} is not supported; leave it out"
                raise ApiError(message, param=name, code="unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            expected = cls.model_fields[name].description
            raise ApiError(f"{name}: {expected or problem['msg']}", param=name) from None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def sampling(self) -> dict[str, Any]:
        """As fields of `DecodeSettings`."""
        settings = {
            "temperature": self.temperature or 0,
            "repetition_penalty": self.repetition_penalty,
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop,
            "seed": None if self.seed is None else self.seed % SEEDS,
            "ignore_end": self.ignore_eos,
        }
        # Clients send these along with a temperature of 0, where they change nothing.
        cuts = {} if self.temperature == 0 else {"top_p": self.top_p, "top_k": self.top_k}
        return settings | cuts


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def conversation(self) -> list[dict[str, Any]]:
        """`developer` is OpenAI's newer name for the role that chat templates know as `system`."""
        return [
            m | {"role": "system"} if m.get("role") == "developer" else m for m in self.messages
        ]


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]] = Field(
        description="give a string or a list of token ids, or a list of either"
    )
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a string or a list of token ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt
