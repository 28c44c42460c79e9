"""One layer's weights, refitted by ridge regression towards what they were.

It is in NumPy, since every pruned layer has a shape of its own that XLA would have to compile.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg import cho_factor, cho_solve

RIDGES = (0.5, 4.0, 32.0)
"""The old weights count as this many rows for each input. Held-out rows choose among them: a
late layer has more weights than a few hundred images can determine."""
HELD_OUT_SHARE = 0.2
ITERATIONS = 2
MOST_INPUTS = 8192
"""A wider layer, such as VGG's first linear one, would take gigabytes. Only its bias is fitted."""
_solved = partial(cho_solve, check_finite=False)


class Rows(NamedTuple):
    """`inputs @ matrix + bias + residual` should be `target`. An image's rows are adjacent."""

    inputs: Float[np.ndarray, "rows inputs"]
    residual: Float[np.ndarray, "rows outputs"] | float
    target: Float[np.ndarray, "rows outputs"]


def refit(
    matrix: Float[np.ndarray, "inputs outputs"], bias: np.ndarray, rows: Rows, floor: float
) -> tuple[np.ndarray, np.ndarray]:
    """The activation is flat below `floor`, so any value there matches a target there.

    Plain least squares would spend its freedom on those, and shrink the peaks that get through.
    """
    passes, target = rows.target > floor, np.maximum(rows.target, floor)

    def errors(given: np.ndarray, part: slice = slice(None)) -> np.ndarray:
        return (passes[part] | (given > floor)) * (target[part] - given)

    def recentring(given: np.ndarray) -> np.ndarray:
        counted = (passes | (given > floor)).sum(0, dtype=np.float32)
        return errors(given).sum(0) / np.maximum(counted, 1)

    given = rows.inputs @ matrix + bias + rows.residual
    given += (shift := recentring(given))
    if len(matrix) > MOST_INPUTS:
        return matrix, bias + shift
    x = rows.inputs - (mean := rows.inputs.mean(0))
    held = slice(-max(1, int(HELD_OUT_SHARE * len(x))), None)
    gram, slope = x.T @ x, x.T @ errors(given)
    # The floor keeps a channel that these images barely excite from gaining a huge weight.
    energy = (gram.diagonal() + gram.diagonal().mean() / 10 + 1e-12) * (len(gram) / len(x) + 2e-3)
    other_gram = gram - x[held].T @ x[held]
    other_slope = slope - x[held].T @ errors(given[held], held)

    def held_out_error(ridge: float) -> float:
        change = _solved(_factor(other_gram, ridge * energy), other_slope)
        return np.square(errors(given[held] + x[held] @ change, held)).sum()

    penalty = energy * min(RIDGES, key=held_out_error)
    factor = _factor(gram, penalty)
    change = _solved(factor, slope)
    for _ in range(ITERATIONS - 1 if floor > -np.inf else 0):
        change += _solved(factor, x.T @ errors(given + x @ change) - penalty[:, None] * change)
    return matrix + change, bias + shift + recentring(given + x @ change) - mean @ change


def _factor(gram: np.ndarray, penalty: np.ndarray) -> tuple:
    return cho_factor((gram + np.diag(penalty)).T, overwrite_a=True, check_finite=False)
