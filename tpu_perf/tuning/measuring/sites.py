"""The dots and convolutions of a JAX function, and that function with their layouts constrained."""

from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun
from jaxtyping import Int

from tpu_perf.data import schema

SCOPE = "tpu_perf_site_"
"""With a site's number after it, this is in the name of the site's HLO instruction."""
_SITES = {"dot_general", "conv_general_dilated"}
# Not Pallas kernels or shard_map, whose arrays are not XLA's to lay out.
_HIGHER_ORDER = {"jit", "closed_call", "scan", "while", "cond", "remat2", "checkpoint"}
_HIGHER_ORDER |= {"custom_jvp_call", "custom_vjp_call"}


def with_layouts(
    function: Callable, layouts: dict[int, Int[np.ndarray, " 18"]] | None = None
) -> Callable:
    """`layouts` holds rows of `node_config_feat`, by the sites' numbers in program order."""

    def rewritten(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = jaxpr_as_fun(_Rewriter(layouts or {}).of(traced))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def source_lines(function: Callable, arguments: Sequence[Any]) -> list[str]:
    """Each site's file name, line and function. The folder is left out, since files are shared."""
    rewriter = _Rewriter({})
    rewriter.of(jax.make_jaxpr(function)(*arguments))
    return [PurePath(source_info_util.summarize(info)).name for info in rewriter.sources]


class _Rewriter:
    def __init__(self, layouts: dict[int, np.ndarray]) -> None:
        self._layouts = layouts
        self.sources: list[source_info_util.SourceInfo] = []

    def of(self, value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return value.replace(eqns=[self._equation(equation) for equation in value.eqns])
        return tuple(map(self.of, value)) if type(value) is tuple else value

    def _equation(self, equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name in _HIGHER_ORDER:
            return equation.replace(params={k: self.of(v) for k, v in equation.params.items()})
        if equation.primitive.name not in _SITES:
            return equation
        number = len(self.sources)
        self.sources.append(equation.source_info)
        row = self._layouts.get(number, np.full(schema.LAYOUT_SLOTS, -1))
        output, *inputs = row.reshape(schema.PORTS, -1).tolist()

        def site(*operands: jax.Array) -> jax.Array:
            placed = map(_constrain, operands, inputs)
            with jax.named_scope(f"{SCOPE}{number}"):
                return _constrain(equation.primitive.bind(*placed, **equation.params), output)

        shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]  # type: ignore[attr-defined]
        [call] = jax.make_jaxpr(jax.jit(site))(*shapes).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)


def _constrain(array: jax.Array, slots: Sequence[int]) -> jax.Array:
    minor = [axis for axis in slots if axis >= 0]
    if not minor:
        return array
    major = [axis for axis in range(array.ndim) if axis not in minor]
    return with_layout_constraint(array, Layout(major_to_minor=(*major, *reversed(minor))))
