"""python -m benchmarks.tuning.autotuning [MODULE ...]

Calls `autotune` with its defaults, and then times its answer against the default afresh: in turns,
on new arrays, and through the calls that a user makes. Last, what the decorator adds to a call.
"""

import sys
import timeit
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import gmean

from benchmarks.common import show, timed
from tpu_perf.api import autotune, programs_in

MODULES = "benchmarks.tuning.unseen", "tiles", "layouts"
ROUNDS = 100


def ratio(first, second, rounds=ROUNDS, number=1):
    """Of their median times, and those times."""
    calls = [partial(timeit.timeit, call, number=number) for call in (first, second)]
    seconds = np.median([[call() for call in calls] for _ in range(rounds)], 0) / number
    return seconds[0] / seconds[1], seconds


def waiting(function, *arguments):
    return lambda: jax.block_until_ready(function(*arguments))


def retimed(program):
    """None for an answer that is the default."""
    found, choices = [], {"tiles": program.tiles, "default": program.default}
    seconds = timed(
        lambda: found.append(autotune(program.function, *program.example(), **choices, cache=False))
    )
    [tuned], arguments = found, jax.device_put(program.example())
    if tuned.config == program.default:
        return None, seconds
    default = jax.jit(partial(program.function, **program.default))
    return ratio(waiting(default, *arguments), waiting(tuned, *arguments))[0], seconds


def overhead():
    def scaled(x, y, *, block=1):
        return 2 * x + y

    decorated, x = autotune(tiles={"block": [2]}, cache=False)(scaled), jnp.arange(8.0)
    for name, own in {"called directly": decorated, "inside jit": jax.jit(decorated)}.items():
        _, seconds = ratio(waiting(own, x, x), waiting(jax.jit(scaled), x, x), number=200)
        show("a trivial call", how=name, microseconds=1e6 * seconds[0], jit_alone=1e6 * seconds[1])


if __name__ == "__main__":
    for module in sys.argv[1:] or MODULES:
        found = {program.name: retimed(program) for program in programs_in([module])}
        speed_ups = {name: round(own, 2) for name, (own, _) in found.items() if own}
        show(
            module,
            speed_up=gmean([own or 1 for own, _ in found.values()]),
            kept_the_default=len(found) - len(speed_ups),
            seconds=np.mean([seconds for _, seconds in found.values()]),
            by_program=speed_ups,
        )
    overhead()
