"""The precisions in which a model can run."""

from typing import Any, get_args

import jax.numpy as jnp
from jaxtyping import Array

from runkit.errors import UserError
from skipnet.settings import Precision
from skipnet.transformer.layers.int8 import Int8Linear, Int8Table
from skipnet.transformer.layers.linear import FloatLinear, Linear


def linear_in(precision: Precision, name: str, weight: Array, bias: Array | None) -> Linear:
    if precision not in get_args(Precision):
        raise UserError(f"unknown precision {precision}; use {', '.join(get_args(Precision))}")
    if precision != "int8":
        return FloatLinear(weight, bias, precision)
    return Int8Table(weight) if name in ("embedding", "head") else Int8Linear(weight, bias)


def cache_dtype(precision: Precision) -> Any:
    return jnp.float32 if precision == "float32" else jnp.bfloat16
