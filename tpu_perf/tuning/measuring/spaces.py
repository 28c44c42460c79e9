"""What can be chosen about a function: the layouts of its ops, or its own block sizes."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from runkit.errors import UserError
from tpu_perf.data import schema
from tpu_perf.data.graph import Graph, Kind, LayoutOptions
from tpu_perf.data.hlo.messages import Message, parse
from tpu_perf.data.hlo.nodes import Arrays, Nodes, nodes_of
from tpu_perf.data.hlo.runs import tile_row
from tpu_perf.data.reading.npz import graph_of
from tpu_perf.tuning.measuring.candidates import Choices, layout_options, layouts_of, random_choices
from tpu_perf.tuning.measuring.correctness.derivatives import with_checked_derivatives
from tpu_perf.tuning.measuring.sites import SCOPE, with_layouts

MAX_TILE_CANDIDATES = 100_000
MAX_SITES = 2000
type Tiles = Mapping[str, Sequence[int]]


class LayoutSpace:
    """A choice holds one layout option for each dot and convolution. Option 0 is the default."""

    kind: Kind = "layout"

    def __init__(self, function: Callable, arguments: Sequence[Any]) -> None:
        # JAX keeps a function's trace, even after a global or a helper that it uses has changed.
        function = partial(function)
        self.function, self.arguments = function, arguments
        self._donated = _donated_arguments(function, arguments)
        self.default = jax.jit(function, donate_argnums=self._donated)
        self._nodes = nodes_of(module_of(jax.jit(with_layouts(function)), arguments), inline=True)
        sites = {}
        for row in configurable_rows(self._nodes):
            if ids := re.findall(rf"{SCOPE}(\d+)", self._nodes.instructions[row].metadata.op_name):
                sites[int(ids[-1])] = row
        if not 0 < len(sites) <= MAX_SITES:
            raise UserError(
                f"the function has {len(sites):,} dots and convolutions; layouts can be chosen "
                f"for 1 to {MAX_SITES:,}"
            )
        self._sites = list(sites)
        self.options = options_of(self._nodes, list(sites.values()))
        self.sizes = self.options.sizes

    def candidates(self, count: int, rng: np.random.Generator) -> Choices:
        return random_choices(self.sizes, count, rng)

    def compiled(self, choice: np.ndarray) -> Any:
        if not choice.any():
            return self.default
        layouts = dict(zip(self._sites, layouts_of(self.options, choice), strict=True))
        tuned = jax.jit(with_layouts(self.function, layouts))
        return _only_for(self.arguments, tuned, self.default, self._donated)

    def fingerprint(self, choices: Choices) -> str:
        """Changes when the program of any of these candidates does."""
        return _fingerprint(self.default, self.arguments)

    def config_of(self, choice: np.ndarray) -> dict[str, Any]:
        """The most minor axes of each port that is constrained."""
        rows = layouts_of(self.options, choice).reshape(len(choice), schema.PORTS, -1)
        return {
            f"{self._nodes.instructions[node].opcode} {site}": {
                port: axes[axes >= 0].tolist()
                for port, axes in zip(schema.PORT_NAMES, row, strict=True)
                if axes[0] >= 0
            }
            for site, node, row in zip(self._sites, self.options.nodes, rows, strict=True)
            if (row >= 0).any()
        }

    def coordinates(self, choices: Choices) -> Float[np.ndarray, "configs features"]:
        """Which ports are constrained, and how. Their costs mostly add up."""
        ports = layouts_of(self.options, choices).reshape(len(choices), -1, schema.MAX_RANK)
        by_axis = ports[..., :2, None] == np.arange(schema.MAX_RANK)
        return np.concatenate([by_axis.reshape(len(choices), -1) / 2, ports[..., 0] >= 0], axis=1)

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self._nodes.arrays, self.options)

    def values(self, choices: Choices) -> np.ndarray:
        """The choices as a ranker takes them."""
        return choices.astype(np.uint8)

    def arrays(self, choices: Choices) -> Arrays:
        return self._nodes.arrays | layout_arrays(self.options, choices)


class TileSpace:
    """A choice holds an index into each keyword's block sizes. Index 0 is the default."""

    kind: Kind = "tile"

    def __init__(
        self,
        function: Callable,
        arguments: Sequence[Any],
        tiles: Tiles,
        default: Mapping[str, int] | None = None,
    ) -> None:
        self.function, self.arguments, default = function, arguments, default or {}
        if not 0 < len(tiles) <= schema.MAX_RANK or default.keys() - tiles.keys():
            raise UserError(f"give 1 to {schema.MAX_RANK} names in tiles, and no others in default")
        self._tiles = {}
        for name, given in tiles.items():
            sizes = [*([default[name]] if name in default else []), *given]
            if not sizes or not all(isinstance(x, int | np.integer) and x > 0 for x in sizes):
                raise UserError(f"tiles[{name!r}] is {given!r}; give positive integers")
            self._tiles[name] = np.array(list(dict.fromkeys(sizes)))
        self.sizes = np.array([len(sizes) for sizes in self._tiles.values()])
        self._largest = np.array([sizes.max() for sizes in self._tiles.values()])
        if math.prod(self.sizes.tolist()) > MAX_TILE_CANDIDATES:
            raise UserError(f"the tiles make over {MAX_TILE_CANDIDATES:,} candidates; give fewer")
        bound = partial(function, **self.config_of(np.zeros_like(self.sizes)))
        self._donated = _donated_arguments(bound, arguments)
        self.default = jax.jit(bound, donate_argnums=self._donated)
        self._compiled = {(0,) * len(self.sizes): self.default}

    def candidates(self, count: int, rng: np.random.Generator) -> Choices:
        """The default first, and all the others if there are no more than `count`."""
        every = np.array(list(itertools.product(*map(range, self.sizes))))
        return every[np.r_[0, 1 + np.sort(rng.permutation(len(every) - 1)[: count - 1])]]

    def compiled(self, choice: np.ndarray) -> Any:
        if (key := tuple(choice.tolist())) not in self._compiled:
            bound = jax.jit(partial(self.function, **self.config_of(choice)))
            tuned = with_checked_derivatives(bound, self.default, self.arguments)
            self._compiled[key] = _only_for(self.arguments, tuned, self.default, self._donated)
        return self._compiled[key]

    def fingerprint(self, choices: Choices) -> str:
        """Changes when the program of any of these candidates does."""
        digest = hashlib.sha256()
        for choice in choices:
            try:
                program = _fingerprint(self.compiled(choice), self.arguments)
            except Exception as error:  # The user's function may refuse a size in any way.
                program = type(error).__name__
            digest.update(repr((self.config_of(choice), program)).encode())
        return digest.hexdigest()

    def config_of(self, choice: np.ndarray) -> dict[str, Any]:
        return dict(zip(self._tiles, self._bounds(choice[None])[0].tolist(), strict=True))

    def choice_of(self, config: Mapping[str, int]) -> list[int]:
        """The inverse of `config_of`."""
        return [sizes.tolist().index(config[name]) for name, sizes in self._tiles.items()]

    def coordinates(self, choices: Choices) -> Float[np.ndarray, "configs features"]:
        """Finer among the large sizes, where a doubling can overflow a cache."""
        shares = self._bounds(choices) / self._largest
        return np.log2(shares) / 2 + 2 * np.sqrt(shares)

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self._graph_arrays, None)

    def values(self, choices: Choices) -> np.ndarray:
        """The sizes are the output bounds. The input bounds say how often each fits its largest."""
        bounds = self._bounds(choices)
        steps = -(-self._largest // bounds)
        rows = zip(bounds.tolist(), steps.tolist(), strict=True)
        return np.array([tile_row([], *lists) for lists in rows], np.float32)

    def arrays(self, choices: Choices) -> Arrays:
        return self._graph_arrays | {"config_feat": self.values(choices)}

    @cached_property
    def _graph_arrays(self) -> Arrays:
        arrays = nodes_of(module_of(self.default, self.arguments), inline=True).arrays
        return {key: array for key, array in arrays.items() if key != "node_splits"}

    def _bounds(self, choices: Choices) -> np.ndarray:
        return np.column_stack([x[c] for x, c in zip(self._tiles.values(), choices.T, strict=True)])


type Space = LayoutSpace | TileSpace


def space_of(
    function: Callable,
    arguments: Sequence[Any],
    tiles: Tiles | None = None,
    default: Mapping[str, int] | None = None,
) -> Space:
    if tiles is not None:
        return TileSpace(function, arguments, tiles, default)
    if default:
        raise UserError("default names block sizes, so give their candidates as tiles")
    return LayoutSpace(function, arguments)


def module_of(jitted: Any, arguments: Sequence[Any]) -> Message:
    """Its HLO module before any optimisation, so that nothing is compiled."""
    hlo = jitted.lower(*arguments).compiler_ir("hlo")
    return parse("Module", hlo.as_serialized_hlo_module_proto())


def configurable_rows(nodes: Nodes) -> list[int]:
    return [row for row, i in enumerate(nodes.instructions) if i.opcode in ("dot", "convolution")]


def options_of(nodes: Nodes, rows: Sequence[int]) -> LayoutOptions:
    ports = ([row, *nodes.operands[row][:2]] for row in rows)
    ranks = [[len(nodes.instructions[node].shape.dimensions) for node in own] for own in ports]
    return layout_options(rows, ranks)


def layout_arrays(options: LayoutOptions, choices: Choices) -> Arrays:
    return {
        "node_config_ids": options.nodes.astype(np.int64),
        "node_config_feat": layouts_of(options, choices).astype(np.float32),
    }


def _donated_arguments(function: Callable, arguments: Sequence[Any]) -> tuple[int, ...]:
    """Those that a call gives up to a `jax.jit`, which JAX ignores inside another."""
    traced = jax.make_jaxpr(function)(*arguments)
    donated = {
        id(atom)
        for equation in traced.eqns
        for atom, given_up in zip(
            equation.invars, equation.params.get("donated_invars", ()), strict=False
        )
        if given_up
    }
    flags = [id(variable) in donated for variable in traced.invars]
    trees = jax.tree.unflatten(jax.tree.structure(tuple(arguments)), flags)
    return tuple(i for i, tree in enumerate(trees) if set(jax.tree.leaves(tree)) == {True})


def _only_for(
    arguments: Sequence[Any], tuned: Callable, default: Callable, donated: tuple[int, ...]
) -> Any:
    """Runs `tuned` on the shapes and dtypes that it is checked on, and `default` on any others."""
    checked = _types(arguments)
    return jax.jit(
        lambda *given: (tuned if _types(given) == checked else default)(*given),
        donate_argnums=donated,
    )


def _fingerprint(jitted: Any, arguments: Sequence[Any]) -> str:
    return hashlib.sha256(jitted.lower(*arguments).as_text().encode()).hexdigest()


def _types(arguments: Any) -> Any:
    leaves, structure = jax.tree.flatten(tuple(arguments))
    return structure, [(x.shape, x.dtype) for x in jax.eval_shape(lambda x: x, leaves)]
