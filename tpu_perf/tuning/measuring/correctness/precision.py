"""Runs a traced function with all of its floats at another precision.

Casting the arguments would not do. A function may name its own dtypes, close over its weights, or
draw other random numbers for another dtype.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from tpu_perf.tuning.measuring.correctness.jaxprs import nested_jaxprs

_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_PLACEMENTS = {"device_put", "sharding_constraint", "layout_constraint"}
_OPAQUE = {"pure_callback", "io_callback", "ffi_call"}
_FIXED_PRECISION = {"bitcast_convert_type", *_OPAQUE}


def run_in_precision(jaxpr: Jaxpr, arguments: Any, dtype: type[np.floating]) -> list[jax.Array]:
    """The flat outputs of `jaxpr`, computed in float32 or float64 whether or not x64 is on."""
    leaves = jax.tree.leaves(arguments)
    # A TPU has no float64.
    host = jax.local_devices(backend="cpu")[0] if jax.default_backend() == "tpu" else None
    with jax.enable_x64(True), jax.default_device(host):
        run = jax.jit(partial(_Interpreter(dtype).run, jaxpr))
        return jax.block_until_ready(run(*jax.device_put(leaves, host)))


def rounds_alike(first: Jaxpr, second: Jaxpr) -> bool:
    """Whether the roundings that a higher precision cannot undo are the same in both.

    A constant such as `1 / block` was rounded when it was traced, and a callback keeps its dtypes.
    """
    return set(_fixed_roundings(first)) == set(_fixed_roundings(second))


def _fixed_roundings(program: Jaxpr) -> Iterator[object]:
    for jaxpr in nested_jaxprs(program):
        yield from (object() for equation in jaxpr.eqns if equation.primitive.name in _OPAQUE)
        atoms = (atom for equation in jaxpr.eqns for atom in equation.invars)
        for value in (*jaxpr.consts, *(atom.val for atom in atoms if isinstance(atom, Literal))):
            if jnp.issubdtype(jnp.result_type(value), jnp.floating):
                values = np.asarray(value, np.float32)
                # Zero, infinity and the powers of two are exact.
                if not np.isin(np.abs(np.frexp(values)[0]), (0, 0.5, np.inf)).all():
                    yield hash(values.tobytes())


class _Interpreter:
    def __init__(self, real: type[np.floating]) -> None:
        self._real, self._complex = np.dtype(real), np.promote_types(real, np.complex64)

    def run(self, jaxpr: Jaxpr, *arguments: Any) -> list[Any]:
        values = dict(zip(jaxpr.all_invars, [*jaxpr.consts, *arguments], strict=True))

        def read(atom: Any) -> Any:
            value = atom.val if isinstance(atom, Literal) else values[atom]
            is_ref = isinstance(atom.aval, jax.ref.AbstractRef)
            return value if is_ref else _cast(value, self._dtype(atom.aval.dtype))

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                results = self._apply(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _apply(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        primitive, params = equation.primitive, dict(equation.params)
        if primitive.name in _CALLS:
            return self.run(params.get("call_jaxpr") or params["jaxpr"], *operands)
        if primitive.name in _PLACEMENTS:
            return operands
        if primitive.name == "shard_map":
            return self._shard_map(params, operands)
        if primitive.name == "pallas_call":
            params |= self._interpreted_kernel(params)
        elif primitive.name in _FIXED_PRECISION:
            atoms: list[Any] = equation.invars
            operands = [*map(_cast, operands, (atom.aval.dtype for atom in atoms))]
        else:
            params = {name: self._parameter(value) for name, value in params.items()}
            if "precision" in params:
                params["precision"] = (jax.lax.Precision.HIGHEST,) * 2
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]

    def _interpreted_kernel(self, params: dict[str, Any]) -> dict[str, Any]:
        """No accelerator compiles a Pallas kernel in float64, but `interpret=True` runs one."""
        grid = params["grid_mapping"]
        with grid.trace_env():
            kernel = self._parameter(params["jaxpr"])
        blocks = tuple(
            x.replace(block_aval=self._aval(x.block_aval), array_aval=self._aval(x.array_aval))
            for x in grid.block_mappings
        )
        scratch = tuple(map(self._aval, grid.scratch_avals))
        return {
            "jaxpr": kernel,
            "grid_mapping": grid.replace(block_mappings=blocks, scratch_avals=scratch),
            "out_avals": tuple(map(self._aval, params["out_avals"])),
            "interpret": True,
        }

    def _shard_map(self, params: dict[str, Any], operands: list[Any]) -> Sequence[Any]:
        return jax.shard_map(
            lambda *shards: tuple(self.run(params["jaxpr"], *shards)),
            axis_names=params["newly_manual_axes"],
            **{name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
        )(*operands)

    def _parameter(self, value: Any) -> Any:
        """Such as the dtype of a cast, the body of a loop, or the branches of a `cond`."""
        if isinstance(value, np.dtype):
            return self._dtype(value)
        if isinstance(value, Jaxpr):
            return jax.make_jaxpr(partial(self.run, value))(*map(self._aval, value.in_avals))
        if isinstance(value, tuple) and any(isinstance(x, Jaxpr) for x in value):
            return getattr(value, "_make", tuple)(map(self._parameter, value))
        return value

    def _aval(self, aval: Any) -> Any:
        if isinstance(aval, jax.ref.AbstractRef):
            return aval.update(inner_aval=self._aval(aval.inner_aval))
        return aval.update(dtype=self._dtype(aval.dtype))

    def _dtype(self, dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.complexfloating):
            return self._complex
        return self._real if jnp.issubdtype(dtype, jnp.floating) else dtype


def _cast(value: Any, dtype: Any) -> Any:
    return jnp.asarray(value, dtype) if jnp.issubdtype(dtype, jnp.number) else value
