"""Tells a candidate that only rounds differently from one that computes something else."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from runkit.errors import UserError
from tpu_perf.tuning.measuring.correctness.precision import rounds_alike, run_in_precision

ERROR_RATIO = 4
"""A candidate's rounding error may be this many times the default's."""
FLOAT64_SHARE = 1e-6
"""At most this share of a rounding error is left in float64, whose epsilon is 2e-9 of float32's."""
DIFFERENT = "its outputs differ from the default's"


class Rejected(Exception):
    """A candidate failed to compile or to run, or gave other outputs than the default."""


class Uncheckable(UserError):
    """The default's outputs could not show a wrong candidate."""


class _NoReference(Rejected):
    """The program cannot run at another precision."""


class OutputCheck:
    """Compares outputs with the default's, and if need be with a float64 run, the reference.

    `tolerance` is the relative difference to allow, in place of the default's own error.
    """

    def __init__(
        self, default: Jaxpr, arguments: Any, outputs: Any, tolerance: float | None
    ) -> None:
        self._default, self._arguments, self._tolerance = default, arguments, tolerance
        self._types, self.expected = _types(outputs), numpy_leaves(outputs)
        for (path, _), leaf in zip(jax.tree.leaves_with_path(outputs), self.expected, strict=True):
            if _is_inexact(leaf) and leaf.size and not np.isfinite(leaf).any():
                raise Uncheckable(
                    f"output{jax.tree_util.keystr(path)} is all NaN or infinite, so no candidate "
                    "can be checked; give arguments on which the function is finite"
                )

    def verify(self, outputs: Any, program: Jaxpr | None) -> None:
        """Raises `Rejected`. `program` is None where its arithmetic is the default's."""
        if _types(outputs) != self._types:
            raise Rejected(DIFFERENT)
        found = numpy_leaves(outputs)
        doubtful = [i for i, leaf in enumerate(found) if not self._matches(i, leaf).all()]
        if not doubtful:
            return
        if not all(_is_inexact(found[i]) and self._is_accurate(i, found[i]) for i in doubtful):
            raise Rejected(DIFFERENT)
        # A default with a large error leaves room for dropped terms. In float64 nothing hides them.
        if program is not None:
            self._verify_in_float64(program, {i: found[i] for i in doubtful})

    def verify_winner(self, outputs: Any, program: Jaxpr) -> None:
        """Raises `Rejected` for a fault that 16 bits round away: 1,998 is 2,000 in bfloat16.

        It costs a float64 run even where the outputs match, so not every candidate gets it.
        """
        coarse = {
            index: leaf
            for index, leaf in enumerate(numpy_leaves(outputs))
            if _is_inexact(leaf) and jnp.finfo(leaf.dtype).bits < 32 and leaf.any()
        }
        if coarse and self._tolerance is None:
            with suppress(_NoReference):
                self._verify_in_float64(program, coarse)

    def _matches(self, index: int, found: np.ndarray) -> np.ndarray:
        expected = self.expected[index]
        if not _is_inexact(expected):
            return np.asarray(found == expected)
        tolerance = _resolution(expected.dtype) if self._tolerance is None else self._tolerance
        return _close(found, expected, tolerance)

    def _is_accurate(self, index: int, found: np.ndarray) -> bool:
        """Whether its error is like the default's own."""
        reference = self._reference[index]
        error = max(_distance(self.expected[index], reference), self._float64_error(index))
        if error >= _distance(reference, 0) and self._tolerance != 0:
            # It is zero but for rounding, so the size of the default's noise is luck.
            near = np.isfinite(found)
        elif self._tolerance is None:
            # An exact default is luck too, and a long sum in another order rounds many times.
            least = max(2 * _resolution(found.dtype), 1e-4 * (jnp.finfo(found.dtype).bits == 32))
            near = _close(found, reference, least, ERROR_RATIO * error)
        else:
            return False
        return bool((near | self._matches(index, found)).all())

    def _verify_in_float64(self, program: Jaxpr, leaves: dict[int, np.ndarray]) -> None:
        """The error of these outputs must be gone there."""
        precise, alike = self._run(program, np.float64), rounds_alike(program, self._default)
        for index, found in leaves.items():
            reference, relative = self._reference[index], _resolution(found.dtype)
            if alike:
                relative = min(relative, _resolution(np.dtype(np.float32)))
            rounding = max(_distance(x, reference) for x in (found, self.expected[index]))
            left = max(FLOAT64_SHARE * rounding, self._float64_error(index))
            if not _close(precise[index], reference, relative, left).all():
                raise Rejected(DIFFERENT)

    def _float64_error(self, index: int) -> float:
        """Nothing is more precise, so it is scaled down from float32's."""
        if jnp.finfo(self.expected[index].dtype).bits < 64:
            return 0
        return FLOAT64_SHARE * _distance(self._in_float32[index], self._reference[index])

    @cached_property
    def _reference(self) -> list[np.ndarray]:
        return self._run(self._default, np.float64)

    @cached_property
    def _in_float32(self) -> list[np.ndarray]:
        return self._run(self._default, np.float32)

    def _run(self, program: Jaxpr, dtype: type[np.floating]) -> list[np.ndarray]:
        try:
            return numpy_leaves(run_in_precision(program, self._arguments, dtype))
        except Exception as error:  # Such as a kernel that only its own hardware can run.
            raise _NoReference(
                f"{DIFFERENT}, and it cannot run in {dtype.__name__} ({type(error).__name__}) to "
                "show whether that is rounding; give a tolerance"
            ) from None


def numpy_leaves(tree: Any) -> list[np.ndarray]:
    """Copies on the host. A typed PRNG key is given as its bits."""
    return [np.array(jax.random.key_data(x) if _is_key(x) else x) for x in jax.tree.leaves(tree)]


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_inexact(leaf: np.ndarray) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def _types(outputs: Any) -> Any:
    return jax.tree.structure(outputs), [(x.shape, x.dtype) for x in jax.tree.leaves(outputs)]


def _resolution(dtype: np.dtype) -> float:
    """A relative difference too small to look into: one rounding, or 32 in float32 and above."""
    info = jnp.finfo(dtype)
    return float(info.eps) * (32 if info.bits >= 32 else 1)


def _widened(values: Any) -> np.ndarray:
    return np.asarray(values, np.complex128 if np.iscomplexobj(values) else np.float64)


@np.errstate(invalid="ignore", over="ignore")
def _distance(values: Any, others: Any) -> float:
    """The largest finite difference."""
    gaps = np.abs(_widened(values) - _widened(others))
    return float(np.max(gaps, where=np.isfinite(gaps), initial=0))


@np.errstate(invalid="ignore", over="ignore")
def _close(
    found: np.ndarray, expected: np.ndarray, relative: float, absolute: float = 0
) -> np.ndarray:
    """Values near zero come from cancellation, so they are held to the size of a typical one."""
    found, expected = _widened(found), _widened(expected)
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0
    allowed = np.maximum(relative * np.maximum(sizes, typical), absolute)
    return np.isclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
