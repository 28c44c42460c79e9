"""A decorated function's arguments, as a flat list of arrays and a structure."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from tpu_perf.tuning.cache import digest
from tpu_perf.tuning.examples import abstract
from tpu_perf.tuning.measuring.grid import label


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """It lies in a call's tree structure, and so is part of the key."""

    value: Any
    kind: type
    """True equals 1, but may trace otherwise."""


class Call:
    """What tuning needs to know of one call."""

    def __init__(self, function: Callable, tree: Any, leaves: list[Any]) -> None:
        self.tree, self.leaves, self.types = tree, leaves, [abstract(x) for x in leaves]
        self.traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
        arrays = (
            x for x in leaves if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        )
        self.device = next((next(iter(x.devices())) for x in arrays), None)
        mesh = jax.sharding.get_abstract_mesh()
        self.mesh = jax.sharding.AbstractMesh((), ()) if self.traced else mesh

        def flat(*leaves: Any, **config: Any) -> Any:
            arguments, keywords = _unflattened(tree, leaves)
            return function(*arguments, **keywords, **config)

        self.flat = flat
        arguments, self.keywords = jax.tree.unflatten(tree, self.types)
        named = (f"{name}={_described(x)}" for name, x in self.keywords.items())
        self.description = ", ".join([*map(_described, arguments), *named])

    def bound(self, function: Callable, leaves: Sequence[Any]) -> Callable:
        arguments, keywords = _unflattened(self.tree, leaves)
        return functools.partial(function, *arguments, **keywords)


def _described(argument: Any) -> str:
    """Short, even for a whole model's weights."""
    if isinstance(argument, _Static):
        return str(label(argument.value))
    if isinstance(argument, jax.ShapeDtypeStruct):
        return f"{argument.dtype}{list(argument.shape)}"
    parts = [_described(x) for x in jax.tree.leaves(argument)]
    return f"{type(argument).__name__} {digest(parts)[:8]}" if parts else "None"


def held(value: Any, is_static: bool) -> Any:
    return _Static(value, type(value)) if is_static else value


def _unflattened(tree: Any, leaves: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _Static) else x,
        jax.tree.unflatten(tree, leaves),
        is_leaf=lambda x: isinstance(x, _Static),
    )
