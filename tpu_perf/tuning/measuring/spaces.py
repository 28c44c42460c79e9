"""What can be chosen about a function: the layouts of its ops, or its own block sizes."""

import hashlib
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
from tpu_perf.tuning.measuring.grid import Grid, Tiles
from tpu_perf.tuning.measuring.sites import SCOPE, source_lines, with_layouts

MAX_SITES = 2000
SOURCE_LINES = "node_config_source"
"""In a function's arrays: where in its code each configurable op is."""


class LayoutSpace:
    """A choice holds one layout option for each dot and convolution. Option 0 is the default."""

    kind: Kind = "layout"

    def __init__(self, function: Callable, arguments: Sequence[Any]) -> None:
        # JAX keeps a function's trace, even after a global or a helper that it uses has changed.
        function = partial(function)
        self.code, self.function, self.arguments = function, function, arguments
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
        self.function_of, self.labels_of = self.compiled, self.config_of

    def candidates(self, count: int, rng: np.random.Generator) -> Choices:
        return random_choices(self.sizes, count, rng)

    def compiled(self, choice: np.ndarray) -> Any:
        if not choice.any():
            return self.default
        layouts = dict(zip(self._sites, layouts_of(self.options, choice), strict=True))
        tuned = jax.jit(with_layouts(self.function, layouts))
        return _only_for(self.arguments, tuned, self.default, self._donated)

    def compiler_options_of(self, choice: np.ndarray) -> dict[str, Any]:
        return {}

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
        lines = source_lines(self.function, self.arguments)
        sources = {SOURCE_LINES: np.array([lines[site] for site in self._sites])}
        return self._nodes.arrays | layout_arrays(self.options, choices) | sources


class TileSpace:
    """The candidates of a grid: block sizes, other keywords and compiler options."""

    kind: Kind = "tile"

    def __init__(self, function: Callable, arguments: Sequence[Any], grid: Grid) -> None:
        self.function, self.arguments, self.grid, self.sizes = function, arguments, grid, grid.sizes
        self.config_of, self.labels_of = grid.config_of, grid.labels_of
        self.coordinates, self.compiler_options_of = grid.coordinates, grid.compiler_options_of
        bound = partial(function, **grid.keywords_of(grid.choices[0]))
        self._donated = _donated_arguments(bound, arguments)
        self.default = jax.jit(bound, donate_argnums=self._donated)
        self._by_keywords = {(0,) * len(grid.tiles | grid.options): self.default}

    def candidates(self, count: int, rng: np.random.Generator) -> Choices:
        """The default first, and all the others if there are no more than `count`."""
        every = self.grid.choices
        return every[np.r_[0, 1 + np.sort(rng.permutation(len(every) - 1)[: count - 1])]]

    def compiled(self, choice: np.ndarray) -> Any:
        inner = self._with_keywords(choice)
        if options := self.compiler_options_of(choice):
            return jax.jit(partial(inner), donate_argnums=self._donated, compiler_options=options)
        return inner

    def function_of(self, choice: np.ndarray) -> Callable:
        """For users to call. Only an outermost jit takes compiler options."""
        outer, inner = self.compiled(choice), self._with_keywords(choice)
        checked = _types(self.arguments)

        def either(*given: Any) -> Any:
            traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
            return (inner if traced or _types(given) != checked else outer)(*given)

        return inner if outer is inner else either

    def fingerprint(self, choices: Choices) -> str:
        """Changes when the program of any of these candidates does."""
        digest = hashlib.sha256()
        for choice in choices:
            try:
                program = _fingerprint(self.compiled(choice), self.arguments)
            except Exception as error:  # The user's function may refuse a size in any way.
                program = type(error).__name__
            digest.update(repr((self.labels_of(choice), program)).encode())
        return digest.hexdigest()

    @property
    def code(self) -> Any:
        """All that decides the candidates' programs."""
        return [self.function, self.grid.options] if self.grid.options else self.function

    @cached_property
    def graph(self) -> Graph:
        return graph_of(self._graph_arrays, None)

    def values(self, choices: Choices) -> np.ndarray:
        """The sizes are the output bounds. The input bounds say how often each fits its largest."""
        bounds = self.grid.block_sizes(choices)
        steps = -(-self.grid.largest // bounds)
        rows = zip(bounds.tolist(), steps.tolist(), strict=True)
        return np.array([tile_row([], *lists) for lists in rows], np.float32)

    def arrays(self, choices: Choices) -> Arrays:
        return self._graph_arrays | {"config_feat": self.values(choices)}

    @cached_property
    def _graph_arrays(self) -> Arrays:
        arrays = nodes_of(module_of(self.default, self.arguments), inline=True).arrays
        return {key: array for key, array in arrays.items() if key != "node_splits"}

    def _with_keywords(self, choice: np.ndarray) -> Any:
        keywords = self.grid.keywords_of(choice)
        if (key := tuple(choice[: len(keywords)].tolist())) not in self._by_keywords:
            bound = jax.jit(partial(self.function, **keywords))
            tuned = with_checked_derivatives(bound, self.default, self.arguments)
            self._by_keywords[key] = _only_for(self.arguments, tuned, self.default, self._donated)
        return self._by_keywords[key]


type Space = LayoutSpace | TileSpace


def space_of(
    function: Callable,
    arguments: Sequence[Any],
    tiles: Tiles | None = None,
    default: Mapping[str, int] | None = None,
) -> Space:
    if tiles is not None:
        return TileSpace(function, arguments, Grid.of(tiles, default))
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
    return structure, [(x.shape, x.dtype) for x in map(jax.typeof, leaves)]
