"""Choices that several systems offer. Importing this does not import JAX."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

Precision = Literal["float32", "bfloat16", "int8"]
Tuning = Literal["lora", "qlora", "full"]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
