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
        return cls(leaves, _Rebuilder(structure))

    @property
    def tree(self) -> T:
        return self.rebuild(self.leaves)


@functools.cache
class _Rebuilder:
    """One object for equal structures, so that they share compiled programs."""

    def __init__(self, structure: Any) -> None:
        self._structure = structure

    def __call__(self, leaves: list[Any]) -> Any:
        return self._structure.unflatten(leaves)

    def __repr__(self) -> str:
        return repr(self._structure)
