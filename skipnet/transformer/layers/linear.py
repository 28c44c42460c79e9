"""Linear layers in float32 and bfloat16, and the matrix product that every precision uses."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Num

type Weight = Float[Array, "outputs inputs"]

FEW_ROWS = 64


def product(
    x: Num[Array, "... inputs"], weight: Num[Array, "outputs inputs"], result: Any = jnp.float32
) -> Num[Array, "... outputs"]:
    """`x @ weight.T`, accumulated in `result`."""
    # Left to itself, a TPU multiplies float32 in bfloat16.
    precision = "highest" if weight.dtype == jnp.float32 else None

    def dot(left: Array, right: Array) -> Array:
        return jax.lax.dot_general(left, right, (([1], [1]), ([], [])), precision, result)

    def on_cpu(rows: Array, weight: Array) -> Array:
        # One row misses XLA's fast kernels. They repack their right operand on every call, so the
        # weight goes on the left, except in bfloat16. The barriers keep XLA from undoing this.
        keep = jax.lax.optimization_barrier
        padded = keep(jnp.pad(rows, [(0, int(len(rows) == 1)), (0, 0)]))
        if weight.dtype == jnp.bfloat16:
            return keep(dot(padded, weight))[: len(rows)]
        return keep(dot(weight, padded))[:, : len(rows)].T

    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > FEW_ROWS:
        y = (_bfloat16_dot if weight.dtype == jnp.bfloat16 else dot)(rows, weight)
    else:
        y = jax.lax.platform_dependent(rows, weight, cpu=on_cpu, default=dot)
    return y.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _bfloat16_dot(rows: Array, weight: Array) -> Array:
    """Left to JAX, the backward pass would multiply in float32, at half the speed."""
    return jnp.einsum("ri,oi->ro", rows, weight, preferred_element_type=jnp.float32)


def _bfloat16_gradients(operands: tuple[Array, Array], gradient: Array) -> tuple[Array, ...]:
    (rows, weight), narrow = operands, gradient.astype(jnp.bfloat16)
    return tuple(
        jnp.einsum(subscripts, narrow, other, preferred_element_type=jnp.float32).astype(like.dtype)
        for subscripts, other, like in [("ro,oi->ri", weight, rows), ("ro,ri->oi", rows, weight)]
    )


_bfloat16_dot.defvjp(lambda *operands: (_bfloat16_dot(*operands), operands), _bfloat16_gradients)


class Linear(nnx.Module):
    """Takes and returns float32. `dtype` is the float type that is as fine as its weight."""

    def __init__(self, bias: Float[Array, " outputs"] | None, dtype: Any = jnp.bfloat16) -> None:
        self.dtype = jnp.dtype(dtype)
        self.bias = None if bias is None else nnx.Param(bias.astype(jnp.float32))

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = self.multiply(x)
        return y if self.bias is None else y + self.bias[...]

    def multiply(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        raise NotImplementedError

    def rows(self, outputs: Int[Array, "..."] | slice) -> Float[Array, "... inputs"]:
        """Rows of the weight in float32: an embedding, or part of an output head."""
        raise NotImplementedError


class FloatLinear(Linear):
    def __init__(self, weight: Weight, bias: Array | None, dtype: Any = jnp.float32) -> None:
        super().__init__(bias, dtype)
        self.weight = nnx.Param(weight.astype(dtype))

    def multiply(self, x: Array) -> Array:
        return product(x.astype(self.weight.dtype), self.weight[...])

    def rows(self, outputs: Array | slice) -> Array:
        return self.weight[...][outputs].astype(jnp.float32)
