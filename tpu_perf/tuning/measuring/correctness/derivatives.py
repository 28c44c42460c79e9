"""Keeps a tuned function's derivatives right, although only its outputs were checked."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from tpu_perf.tuning.measuring.correctness.jaxprs import nested_equations


def with_checked_derivatives(tuned: Any, default: Callable, arguments: Any) -> Callable:
    """The jitted `tuned`, but differentiated as `default` if it has derivative rules of its own.

    JAX derives equal derivatives from equal functions. A hand-written backward pass is another
    program, in which the same block size may be wrong.
    """
    equations = list(nested_equations(tuned.trace(*arguments).jaxpr))
    if any(equation.primitive.name == "custom_vjp_call" for equation in equations):
        reverse = jax.custom_vjp(tuned)
        reverse.defvjp(lambda *given: jax.vjp(default, *given), lambda pull, back: pull(back))
        return reverse
    if any(map(_is_users_jvp, equations)):
        forward = jax.custom_jvp(tuned)
        forward.defjvp(lambda primals, tangents: jax.jvp(default, primals, tangents))
        return forward
    return tuned


def _is_users_jvp(equation: JaxprEqn) -> bool:
    """Not that of one of JAX's own functions, such as `relu`, which knows no block size."""
    if equation.primitive.name != "custom_jvp_call":
        return False
    source = Path(equation.params["call_jaxpr"].debug_info.func_filename or "")
    root = Path(jax.__file__).parent
    # The kernels in jax.experimental do take block sizes.
    return not source.is_relative_to(root) or source.is_relative_to(root / "experimental")
