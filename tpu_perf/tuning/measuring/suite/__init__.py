"""Programs to measure, each of a few milliseconds on a CPU."""

from collections.abc import Callable

import jax

from tpu_perf.tuning.measuring.collecting import Program


def program(*shapes: tuple[int, ...], **tiles: list[int]) -> Callable[[Callable], Program]:
    """Of float32 arguments. Each size's default is the one nearest 128, a common first guess."""
    arguments = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    default = {name: min(sizes, key=lambda x: abs(x - 128)) for name, sizes in tiles.items()}
    return lambda function: Program(function.__name__, function, arguments, tiles or None, default)
