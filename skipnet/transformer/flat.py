"""Modules in a form that a compiled function can take cheaply."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat[T]:
    """Flattening a model's modules on every call would take as long as a token does."""

    leaves: list[Any]
    rebuild: Callable[[list[Any]], T] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: T) -> "Flat[T]":
        leaves, structure = jax.tree.flatten(tree)
        return cls(leaves, _rebuilder(structure))

    @property
    def tree(self) -> T:
        return self.rebuild(self.leaves)


@functools.cache
def _rebuilder(structure: Any) -> Callable:
    """One object for equal structures, so that they share compiled programs."""
    return lambda leaves: structure.unflatten(leaves)
