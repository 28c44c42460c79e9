"""From a JAX function to a faster one, on whichever backend JAX has."""

import hashlib
import json
import math
import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit.errors import UserError
from runkit.files import cache_root, write_json
from runkit.rundir import Record
from tpu_perf.tuning.search import load_for_tuning
from tpu_perf.tuning.spaces import Space, Tiles, space_of
from tpu_perf.tuning.timing import Bench, Rejected, device_name
from tpu_perf.tuning.tuner import Tuner

FORMAT = 1
MAX_MEASUREMENTS = 1000


@dataclass(frozen=True)
class Tuned:
    """Call it as you would the function, without the block sizes."""

    function: Callable
    config: dict[str, Any]
    """The block sizes, or the layouts that were constrained."""
    speed_up: float
    """Over the default, in timings that chose nothing. It is 1 where the default was kept."""
    measurements: int
    rejected: list[Record]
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

    A size's default is its first, unless `default` gives one. `run` is a trained run to start
    from. `tolerance` bounds the outputs' relative difference; by default it follows their dtype.
    """
    if not 1 <= measurements <= MAX_MEASUREMENTS:
        raise UserError(f"measurements is {measurements}; give 1 to {MAX_MEASUREMENTS:,}")
    space = space_of(function, arguments, tiles, default)
    ranker = load_for_tuning(run, space.kind) if run else None
    bench = Bench(space, tolerance)
    start = ranker and ranker.run.best_record()
    path = _cache_file(space, [tiles, default, start, measurements, seconds, tolerance, seed])
    answer = _recalled(path, bench) if cache else None
    if not (cached := answer is not None):
        answer = Tuner(space, bench, ranker, np.random.default_rng(seed)).run(measurements, seconds)
        if cache:
            write_json(path, answer)
    assert answer is not None
    choice = np.array(answer.pop("choice"))
    return Tuned(space.compiled(choice), space.described(choice), **answer, cached=cached)


def _cache_file(space: Space, asked: list[Any]) -> Path:
    program = space.default.lower(*space.arguments).as_text()
    machine = device_name(), platform.node(), jax.__version__
    key = hashlib.sha256(repr((program, machine, asked)).encode()).hexdigest()[:32]
    return cache_root() / f"tuned-{FORMAT}" / f"{key}.json"


def _recalled(path: Path, bench: Bench) -> Record | None:
    """Checked again: the key holds the default's program, and an edit may touch only another's."""
    with suppress(OSError, ValueError, LookupError, Rejected):
        answer = json.loads(path.read_text())
        bench.call(np.array(answer["choice"]))
        return answer
    return None
