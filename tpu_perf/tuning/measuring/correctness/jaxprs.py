"""Walks a traced program."""

from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params


def nested_jaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """Itself, and the bodies of its calls, loops and kernels."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from nested_jaxprs(inner)


def nested_equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    return (equation for jaxpr in nested_jaxprs(program) for equation in jaxpr.eqns)
