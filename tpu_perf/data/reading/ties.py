"""Finds the ops that a file's configs change together."""

import numpy as np
from jaxtyping import Int, UInt8

from tpu_perf.distinct import distinct

ROWS_AT_ONCE = 1024


def tied_groups(
    choices: UInt8[np.ndarray, "rows ops"], within: Int[np.ndarray, "ops ..."]
) -> Int[np.ndarray, " ops"]:
    """Number the groups of ops that take the same option as each other in every row.

    A file's options are numbered in order of appearance, so these are the ops that split its rows
    in the same way. The autotuner behind TPUGraphs changes such a group as one.

    Args:
        choices: Each op's option in each row.
        within: Ops that differ here are kept apart.
    """
    groups, examples = distinct(within)
    for start in range(0, len(choices), ROWS_AT_ONCE):
        rows = choices[start : start + ROWS_AT_ONCE]
        if not np.array_equal(rows, rows.take(examples[groups], axis=1)):
            groups, examples = distinct(np.column_stack([groups, distinct(rows.T).ids]))
    return groups
