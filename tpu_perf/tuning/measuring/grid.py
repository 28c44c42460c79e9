"""The values that a user lists for a function's keywords and for XLA's options."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from runkit.errors import UserError
from tpu_perf.data import schema
from tpu_perf.tuning.measuring.candidates import Choices

MAX_CANDIDATES = 100_000
type Tiles = Mapping[str, Sequence[int]]
type Options = Mapping[str, Sequence[Hashable]]


@dataclass(frozen=True)
class Grid:
    """A choice holds an index into each name's values. Index 0 is the default."""

    tiles: dict[str, list[Any]]
    options: dict[str, list[Any]]
    compiler_options: dict[str, list[Any]]
    where: Callable[..., bool] | None = field(default=None, repr=False)
    """Of one value for each keyword."""

    @classmethod
    def of(
        cls,
        tiles: Tiles | None = None,
        default: Mapping[str, Any] | None = None,
        options: Options | None = None,
        compiler_options: Options | None = None,
    ) -> Self:
        """Each name's default is its first value. A compiler option's is None, for XLA's own."""
        tiles, options, flags = tiles or {}, options or {}, compiler_options or {}
        names, default = [*tiles, *options, *flags], default or {}
        if any(default.get(name) is not None for name in flags):
            raise UserError("a compiler option's default is XLA's own; leave it out of default")
        if not names or len(tiles) > schema.MAX_RANK or default.keys() - names:
            raise UserError(f"give 1 to {schema.MAX_RANK} names in tiles, and no others in default")
        if len(set(names)) < len(names):
            raise UserError(f"{max(names, key=names.count)} is listed twice; list it once")
        first = dict.fromkeys(flags) | dict(default)
        groups = {"tiles": tiles, "options": options, "compiler_options": flags}
        grid = cls(*(_listed(kind, group, first) for kind, group in groups.items()))  # type: ignore[arg-type]
        if math.prod(grid.sizes.tolist()) > MAX_CANDIDATES:
            raise UserError(f"the values make over {MAX_CANDIDATES:,} candidates; give fewer")
        return grid

    def restricted(self, where: Callable[..., bool] | None) -> Self:
        """Without what `where` rules out. If that is the default, the next candidate is."""
        if where is None:
            return self
        grid = replace(self, where=where)
        if not len(grid.choices):
            raise UserError("`where` rules out every candidate for these arguments; list others")
        first = grid.keywords_of(grid.choices[0])
        return replace(self.of(self.tiles, first, self.options, self.compiler_options), where=where)

    def without(self, names: Sequence[str]) -> Self:
        groups = self.tiles, self.options, self.compiler_options
        kept = ({name: own for name, own in g.items() if name not in names} for g in groups)
        return type(self)(*kept)  # type: ignore[arg-type]

    @cached_property
    def values(self) -> dict[str, list[Any]]:
        return self.tiles | self.options | self.compiler_options

    @property
    def sizes(self) -> np.ndarray:
        return np.array([len(own) for own in self.values.values()], int)

    @cached_property
    def choices(self) -> Choices:
        """All that are allowed, the default first."""
        every, where = itertools.product(*map(range, self.sizes)), self.where
        return np.array([c for c in every if not where or where(**self.keywords_of(c))], int)

    @cached_property
    def labels(self) -> dict[str, list[Any]]:
        """The values as JSON can hold them, the same in every process."""
        return {name: _labels(own) for name, own in self.values.items()}

    def config_of(self, choice: Any) -> dict[str, Any]:
        return {name: own[i] for (name, own), i in zip(self.values.items(), choice, strict=True)}

    def labels_of(self, choice: Any) -> dict[str, Any]:
        return {name: own[i] for (name, own), i in zip(self.labels.items(), choice, strict=True)}

    def choice_of(self, labels: Mapping[str, Any]) -> list[int]:
        """The inverse of `labels_of`."""
        return [own.index(labels[name]) for name, own in self.labels.items()]

    def keywords_of(self, choice: Any) -> dict[str, Any]:
        config = self.config_of(choice)
        return {name: config[name] for name in self.tiles | self.options}

    def compiler_options_of(self, choice: Any) -> dict[str, Any]:
        config = self.config_of(choice)
        return {name: config[name] for name in self.compiler_options if config[name] is not None}

    def block_sizes(self, choices: Choices) -> Int[np.ndarray, "configs tiles"]:
        columns = [np.array(own)[choices[:, i]] for i, own in enumerate(self.tiles.values())]
        return np.reshape(columns, (len(self.tiles), len(choices))).T

    @property
    def largest(self) -> Int[np.ndarray, " tiles"]:
        return np.array([max(own) for own in self.tiles.values()])

    def coordinates(self, choices: Choices) -> Float[np.ndarray, "configs features"]:
        """Finer among the large sizes, where a doubling can overflow a cache. Options have no
        order, so each value has an axis."""
        shares, tiles = self.block_sizes(choices) / self.largest, len(self.tiles)
        axes = [np.eye(size)[own] for size, own in zip(self.sizes, choices.T, strict=True)]
        return np.hstack([np.log2(shares) / 2 + 2 * np.sqrt(shares), *axes[tiles:]])


def without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def label(value: Any) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    return getattr(value, "__name__", None) or without_addresses(str(value))


def _labels(values: list[Any]) -> list[Any]:
    """Values of one name, such as two lambdas, are numbered."""
    own = [label(value) for value in values]
    return [x if own.count(x) == 1 else f"{x} {own[: i + 1].count(x)}" for i, x in enumerate(own)]


def _listed(kind: str, group: Options, default: Mapping[str, Any]) -> dict[str, list[Any]]:
    found = {}
    for name, given in group.items():
        values: list[Any]
        try:
            values = [*dict.fromkeys([*([default[name]] if name in default else []), *given])]
        except TypeError:
            values = []
        if kind == "tiles":
            if not values or not all(isinstance(x, int | np.integer) and x > 0 for x in values):
                raise UserError(
                    f"tiles[{name!r}] is {given!r}; give positive integers, or list it in options"
                )
            values = [int(x) for x in values]
        elif not values or isinstance(given, str):
            raise UserError(f"{kind}[{name!r}] is {given!r}; give a list of hashable values")
        found[name] = values
    return found
