"""Choices that several systems offer. Importing this does not import JAX."""

from typing import Literal

Precision = Literal["float32", "bfloat16", "int8"]
