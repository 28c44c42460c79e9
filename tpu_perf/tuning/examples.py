"""Values to tune on, for arguments that have none yet or only placeholders."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def abstract(x: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def random_like(x: jax.ShapeDtypeStruct, rng: np.random.Generator, positive: bool = False) -> Any:
    """Integers are 0 or 1, which index any axis."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jnp.zeros(x.shape, x.dtype)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        values = rng.integers(2, size=x.shape)
    else:
        values = rng.standard_normal(x.shape, np.float32) / 4
    values = np.asarray(abs(values) if positive else values).astype(x.dtype)
    return values.item() if x.weak_type and not x.shape else values


def realistic(leaves: Sequence[Any], positive: bool) -> list[Any]:
    """With random numbers for tracers. So too for the zeros or ones of a warm-up call, on which a
    candidate that skips work could give the right outputs."""
    rng = np.random.default_rng(0)

    def example(x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            return random_like(abstract(x), rng, positive)
        if np.size(x) > 1 and jnp.issubdtype(x.dtype, jnp.floating) and x.min() == x.max():
            return jax.device_put(
                random_like(abstract(x), rng, positive), getattr(x, "sharding", None)
            )
        return x

    return [example(x) for x in leaves]
