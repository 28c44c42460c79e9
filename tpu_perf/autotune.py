"""From a JAX function to a faster one, on whichever backend JAX has."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runkit.errors import UserError
from tpu_perf.tuning.cache import TuningCache
from tpu_perf.tuning.measuring.spaces import Tiles, space_of
from tpu_perf.tuning.measuring.timing import Harness
from tpu_perf.tuning.results import Rejection
from tpu_perf.tuning.search import load_for_tuning
from tpu_perf.tuning.tuner import MAX_MEASUREMENTS, Tuner


@dataclass(frozen=True)
class Tuned:
    """The tuned function, called without block sizes. On other shapes it runs the default."""

    function: Callable
    config: dict[str, Any]
    """The block sizes, or the layouts that were constrained."""
    speed_up: float
    """Over the default, in timings that chose nothing, made by this call. 1 for the default."""
    measurements: int
    rejected: list[Rejection]
    """The candidates that failed or gave other outputs, each with its cause."""
    cached: bool

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def autotune(
    function: Callable,
    *arguments: Any,
    tiles: Tiles | None = None,
    default: Mapping[str, int] | None = None,
    run: str | Path | None = None,
    measurements: int = 24,
    seconds: float = math.inf,
    tolerance: float | None = None,
    cache: bool = True,
    seed: int = 0,
) -> Tuned:
    """Choose among `tiles`, the values of the function's keyword arguments; or, with none, the
    layouts of its dots and convolutions.

    Args:
        function: Of arrays or trees of them. If it is jitted, it keeps its donated arguments.
        *arguments: Realistic examples, on which candidates are checked and timed.
        tiles: The sizes to try, by keyword.
        default: The sizes to beat; otherwise each keyword's first.
        run: A trained run to start from.
        measurements: How many candidates to time, the default included.
        seconds: Start no candidate after this long.
        tolerance: The relative difference to allow in outputs. Without it, a candidate may differ
            by rounding, and be about as far from a float64 run as the default is.
        cache: Whether to reuse and keep answers.
        seed: For drawing candidates.

    Returns:
        The fastest candidate that is right, or the default.

    Raises:
        UserError: If a keyword is out of range, or the outputs could not show a wrong candidate.
    """
    if not 1 <= measurements <= MAX_MEASUREMENTS:
        raise UserError(f"measurements is {measurements}; give 1 to {MAX_MEASUREMENTS:,}")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UserError(f"tolerance is {tolerance}; give a finite number of at least 0")
    space = space_of(function, arguments, tiles, default)
    ranker = load_for_tuning(run, space.kind) if run else None
    tuner = Tuner(space, Harness(space, tolerance), ranker, np.random.default_rng(seed))
    start = ranker and ranker.run.best_record()
    entry = TuningCache(space, [tiles, default, start, measurements, seconds, tolerance, seed])
    earlier = (entry.read() or entry.migrate(tuner.harness)) if cache else None
    recalled = earlier and tuner.revalidate(earlier)
    result, speed_up = recalled or tuner.run(measurements, seconds)
    if cache and not recalled:
        entry.write(result, tuner.tried)
    choice = np.array(result.choice)
    tuned, config = space.compiled(choice), space.config_of(choice)
    return Tuned(tuned, config, speed_up, result.measurements, result.rejected, bool(recalled))
