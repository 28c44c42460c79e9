"""The precisions in which a model can run."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from runkit.errors import UserError
from skipnet.settings import Precision
from skipnet.transformer.layers.int8 import Int8Linear, Int8Table
from skipnet.transformer.layers.linear import FloatLinear, Linear

BYTES_PER_WEIGHT = {"float32": 4, "bfloat16": 2, "int8": 1}


def linear_in(precision: Precision, name: str, weight: Array, bias: Array | None) -> Linear:
    """The module called `name`, with its weight stored in `precision`."""
    if precision not in BYTES_PER_WEIGHT:
        raise UserError(f"unknown precision {precision}; use {', '.join(BYTES_PER_WEIGHT)}")
    if precision != "int8":
        return FloatLinear(weight, bias, precision)
    return Int8Table(weight) if name in ("embedding", "head") else Int8Linear(weight, bias)


def cache_dtype(precision: Precision) -> Any:
    return jnp.float32 if precision == "float32" else jnp.bfloat16
