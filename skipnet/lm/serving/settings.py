"""What a user can choose about serving. Importing this does not import JAX."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from skipnet.lm.settings import MAX_ROWS


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The server's port and limits."""

    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """On 127.0.0.1. With 0, the system picks a free one."""
    batch_size: Annotated[int, Field(ge=1, le=MAX_ROWS)] = 8
    """How many prompts decode together."""
    max_queue: NonNegativeInt = 64
    """How many more prompts may wait. A request past that gets status 429."""
    max_context: PositiveInt = 2048
    """The most tokens in a prompt and its answer together. With --batch-size it bounds memory."""
    default_max_tokens: PositiveInt = 256
    """The longest answer to a request that gives no max_tokens."""
    max_request_bytes: PositiveInt = 1 << 20
    """A larger request gets status 413."""
