"""From a JAX function to a faster one, on whichever backend JAX has."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, overload

from runkit.errors import UserError
from runkit.storage.paths import local_path
from tpu_perf.tuning.cache import TuningCache
from tpu_perf.tuning.decorator import Autotuned, Decoration
from tpu_perf.tuning.measuring.grid import Grid, Options, Tiles
from tpu_perf.tuning.measuring.spaces import LayoutSpace, TileSpace
from tpu_perf.tuning.measuring.timing import Harness
from tpu_perf.tuning.tuned import Tuned
from tpu_perf.tuning.tuner import Limits, Tuner


@overload
def autotune(function: None = None, **keywords: Any) -> Callable[[Callable], Autotuned]: ...
@overload
def autotune(function: Callable, *arguments: Any, **keywords: Any) -> Tuned: ...
def autotune(  # type: ignore[misc]
    function: Callable | None = None,
    *arguments: Any,
    tiles: Tiles | None = None,
    options: Options | None = None,
    compiler_options: Options | None = None,
    where: Callable[..., bool] | None = None,
    default: Mapping[str, Any] | None = None,
    run: str | Path | None = None,
    measurements: int = 24,
    seconds: float = math.inf,
    memory: float | None = None,
    tolerance: float | None = None,
    cache: bool = True,
    seed: int = 0,
    static_argnames: str | Sequence[str] = (),
    file: str | Path | None = None,
    search: bool = True,
) -> Tuned | Callable[[Callable], Autotuned]:
    """Choose the values of a function's keyword arguments and of XLA's options; or, with none
    listed, the layouts of its dots and convolutions.

    Without a function this is a decorator, which tunes once for each shape, dtype and device.

    Args:
        function: Of arrays or trees of them. If it is jitted, it keeps its donated arguments.
        *arguments: Realistic examples, on which candidates are checked and timed.
        tiles: The block sizes to try, by keyword.
        options: Other values to try, of any hashable kind, by keyword.
        compiler_options: The values to try for XLA's options, by name.
        where: Takes the function's own arguments and keywords, and says if they go together.
        default: The values to beat; otherwise each keyword's first. A decorator prefers the
            defaults in the function's signature.
        run: A trained run to start from.
        measurements: How many candidates to time, the default included.
        seconds: Start no candidate after this long.
        memory: The most bytes that a candidate may use on a device. Others are never run.
        tolerance: The relative difference to allow in outputs. Without it, a candidate may differ
            by rounding, and be about as far from a float64 run as the default is.
        cache: Whether to reuse and keep answers.
        seed: For drawing candidates.
        static_argnames: For a decorator, as in `jax.jit`.
        file: For a decorator, a JSON file to keep the answers in, in place of the cache.
        search: For a decorator. If false, a call with no stored answer runs the default.

    Returns:
        The fastest candidate that is right, or the default; or else the decorator.

    Raises:
        UserError: If a keyword is out of range, or the outputs could not show a wrong candidate.
    """
    limits = Limits(str(run) if run else None, measurements, seconds, memory, tolerance, seed)
    has_grid = (tiles, options, compiler_options) != (None, None, None)
    if not has_grid and (default or where):
        raise UserError("default and where are about keywords, so list their tiles or options")

    def grid_with(first: Mapping[str, Any]) -> Grid | None:
        first = {**first, **(default or {})}
        return Grid.of(tiles, first, options, compiler_options) if has_grid else None

    def decorate(function: Callable) -> Autotuned:
        grid = grid_with(_defaults_of(function, [*(tiles or ()), *(options or ())]))
        static = [static_argnames] if isinstance(static_argnames, str) else static_argnames
        path = local_path(file).absolute() if file else None
        return Autotuned(function, Decoration(grid, where, limits, static, path, cache, search))

    if function is None:
        return decorate
    if static_argnames or file or not search:
        raise UserError("static_argnames, file and search are for the decorator, @autotune(...)")
    if grid := grid_with({}):
        grid = grid.restricted(where and partial(where, *arguments))
    space = TileSpace(function, arguments, grid) if grid else LayoutSpace(function, arguments)
    tuner = Tuner(space, Harness(space, tolerance, memory), limits)
    start = tuner.ranker and tuner.ranker.run.best_record()
    asked: list[Any] = [tiles, default, start, measurements, seconds, tolerance, seed]
    if options or compiler_options or where or memory is not None:
        asked[:2] = grid and (grid.labels, grid.choices.tolist()), memory
    entry = TuningCache(space, asked)
    earlier = (entry.read() or entry.migrate(tuner.harness)) if cache else None
    recalled = earlier and tuner.revalidate(earlier)
    result, speed_up = recalled or tuner.run()
    if cache and not recalled:
        entry.write(result, tuner.tried)
    return tuner.tuned(result, speed_up, cached=bool(recalled))


def _defaults_of(function: Callable, names: Sequence[str]) -> dict[str, Any]:
    """So that the values to beat are those that the undecorated function runs."""
    given = inspect.signature(function).parameters.values()
    return {
        own.name: own.default for own in given if own.name in names and own.default is not own.empty
    }
