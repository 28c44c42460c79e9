"""Loops over blocks of rows, from which the blocked programs are built."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def divisors(extent: int, count: int = 10) -> list[int]:
    """The largest divisors."""
    return [size for size in range(1, extent + 1) if extent % size == 0][-count:]


def in_blocks(size: int, *arrays: Array) -> tuple[Array, ...]:
    return tuple(x.reshape(-1, size, *x.shape[1:]) for x in arrays)


def mapped(function: Callable, size: int, *arrays: Array) -> Array:
    """`function` of each block of rows, joined."""
    found = lax.map(lambda blocks: function(*blocks), in_blocks(size, *arrays))
    return found.reshape(-1, *found.shape[2:])


def folded(
    function: Callable, size: int, *arrays: Array, combine: Callable = jnp.add, start: float = 0.0
) -> Any:
    """`function` of each block of rows, combined."""
    blocks = in_blocks(size, *arrays)
    like = jax.eval_shape(function, *(x[0] for x in blocks))
    first = jax.tree.map(lambda x: jnp.full(x.shape, start, x.dtype), like)

    def step(total: Any, block: Any) -> tuple[Any, Any]:
        return jax.tree.map(combine, total, function(*block)), None

    return lax.scan(step, first, blocks)[0]
