"""A function that tunes itself when it first meets a shape."""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit.cli.console import say
from runkit.errors import UserError
from tpu_perf.tuning.answers import Answers, Question
from tpu_perf.tuning.calls import Call, held
from tpu_perf.tuning.examples import realistic
from tpu_perf.tuning.measuring.correctness.outputs import Uncheckable
from tpu_perf.tuning.measuring.grid import Grid
from tpu_perf.tuning.measuring.spaces import LayoutSpace, Space, TileSpace
from tpu_perf.tuning.measuring.timing import Harness, device_name, first_line
from tpu_perf.tuning.tuned import Tuned
from tpu_perf.tuning.tuner import Limits, Tuner

_type_and_place = operator.attrgetter("aval", "sharding")
_tuning = threading.RLock()
"""Two searches at once would disturb each other's timings."""


@dataclass(frozen=True)
class Decoration:
    """What `autotune` was given. With no grid, layouts are tuned."""

    grid: Grid | None
    where: Callable[..., bool] | None
    limits: Limits
    static_argnames: Sequence[str]
    file: Path | None
    cache: bool
    search: bool


class Autotuned:
    """A decorated function. Call it without the keywords that are tuned."""

    def __init__(self, function: Callable, decoration: Decoration) -> None:
        functools.update_wrapper(self, function, updated=())
        self.tuned: dict[str, Tuned] = {}
        """By the arguments' types and the device."""
        self._function, self._decoration = function, decoration
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._static = {*decoration.static_argnames, *(decoration.grid or Grid({}, {}, {})).values}
        parameters = inspect.signature(function).parameters.values()
        self._static_places = {
            place
            for place, own in enumerate(parameters)
            if own.name in decoration.static_argnames and own.kind <= own.POSITIONAL_OR_KEYWORD
        }
        self._by_types: dict[tuple, Callable] = {}
        self._by_question: dict[tuple, Callable] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords or self._static_places:
            arguments = tuple(held(x, i in self._static_places) for i, x in enumerate(arguments))
            keywords = {name: held(x, name in self._static) for name, x in keywords.items()}
        leaves, tree = jax.tree_util.tree_flatten((arguments, keywords))
        try:
            key = tree, *map(_type_and_place, leaves)
        except AttributeError:  # A tracer, a NumPy array or a number, which takes twice as long.
            key = tree, *[(type(x), jax.typeof(x), getattr(x, "sharding", None)) for x in leaves]
        if (run := self._by_types.get(key)) is None:
            with _tuning:
                run = self._by_types[key] = self._first_call(Call(self._function, tree, leaves))
        return run(*leaves)

    def __repr__(self) -> str:
        answers = (f"{self._name}({asked})\n{tuned}" for asked, tuned in self.tuned.items())
        return "\n\n".join(answers) or f"{self._name}, which has not been tuned yet"

    def _first_call(self, call: Call) -> Callable:
        if grid := self._decoration.grid:
            # Only an outermost jit takes compiler options.
            grid = grid.without([*call.keywords, *(grid.compiler_options if call.traced else ())])
            if not grid.values:
                return call.flat
            where = self._decoration.where
            grid = grid.restricted(where and call.bound(where, call.types))
        inner = " inside a transformation" * (call.traced and self._has_compiler_options)
        question = Question(self._name, call.description + inner, device_name(call.device))
        if (key := (question, call.tree)) not in self._by_question:
            default = grid.keywords_of(grid.choices[0]) if grid else {}
            tuned = self._tuned_or_excused(question, call, grid)
            self._by_question[key] = tuned or functools.partial(call.flat, **default)
        return self._by_question[key]

    def _tuned_or_excused(
        self, question: Question, call: Call, grid: Grid | None
    ) -> Callable | None:
        """The caller wants a result, so a function that cannot be tuned still runs."""
        try:
            # The search runs now, even if the call is being traced, and on one shard of a mesh.
            with jax.core.eval_context(), jax.sharding.use_abstract_mesh(call.mesh):
                tuned = self._tune(question, call, grid)
        except Uncheckable as error:
            cause = str(error)
        except UserError:
            raise
        except Exception as error:  # Such as a collective, or a tracer in a closure.
            cause = first_line(error)
        else:
            if tuned:
                self.tuned[f"{question.arguments} on {question.device}"] = tuned
                return tuned.function
            cause = "no answer is stored, and it may not search here"
        say(f"{self._name}({question.arguments}) runs its default: {cause}")
        return None

    def _tune(self, question: Question, call: Call, grid: Grid | None) -> Tuned | None:
        own, limits = self._decoration, self._decoration.limits
        space = (
            TileSpace(call.flat, call.types, grid) if grid else LayoutSpace(call.flat, call.types)
        )
        asked = grid and (grid.labels, grid.choices.tolist()), replace(limits, run=None)
        answers = Answers(own.file, question, space, asked) if own.file or own.cache else None
        harness = functools.cache(lambda: _harness(space, limits, call.leaves))
        if answers and (found := answers.recall(lambda choice: harness().is_right(choice))):
            choice = np.array(found["choice"])
            figures = found["speed_up"], found["measurements"]
            return Tuned(space.function_of(choice), space.config_of(choice), *figures, [], True, [])
        # Hosts that searched alone could choose different programs, and then hang.
        if not own.search or jax.process_count() > 1:
            return None
        say(f"tuning {self._name}({question.arguments})")
        tuner = Tuner(space, harness(), limits)
        result, speed_up = tuner.run()
        if answers:
            answers.record(np.array(result.choice), speed_up, result.measurements)
        return tuner.tuned(result, speed_up, cached=False)

    @property
    def _has_compiler_options(self) -> bool:
        return bool(self._decoration.grid and self._decoration.grid.compiler_options)


def _harness(space: Space, limits: Limits, leaves: Sequence[Any]) -> Harness:
    """Positive numbers suit a function that takes roots or logarithms."""
    with suppress(Uncheckable):
        return Harness(space, limits.tolerance, limits.memory, realistic(leaves, positive=False))
    return Harness(space, limits.tolerance, limits.memory, realistic(leaves, positive=True))
