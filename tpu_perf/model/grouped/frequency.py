"""What a genetic search's file gives away: it keeps the good options, and drops the costly ones.

Each step of the search changes one of G groups to one of its k - 1 other options. An option that
is never kept is therefore in 1 / (G (k - 1)) of the rows, and one that is kept is in more.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tpu_perf.distinct import mean_by_id
from tpu_perf.model.grouped.groups import Groups


class Survival(NamedTuple):
    """The base-2 logarithm of a frequency over that of an option that was never kept."""

    of_option: Float[np.ndarray, " options"]
    of_slot: Float[np.ndarray, "options 3"]
    """Averaged over the group's options that give the slot the same layout."""


def survival_of(groups: Groups) -> Survival:
    ratios = _ratios(groups)
    by_slot = [mean_by_id(ratios, values)[values] for values in groups.slot_values.T]
    return Survival(np.log2(ratios), np.log2(np.column_stack(by_slot)))


def shows_a_search(groups: Groups) -> bool:
    """Whether some option was dropped. In a file of random configs, none is."""
    of_even_share = _frequency(groups) * groups.sizes[groups.owners]
    return bool(np.any((_ratios(groups) < 2) & (of_even_share < 0.4)))


def _frequency(groups: Groups) -> Float[np.ndarray, " options"]:
    return groups.op_options.frequency[groups.leading_options].astype(float)


def _ratios(groups: Groups) -> Float[np.ndarray, " options"]:
    moves = max(1, np.count_nonzero(groups.sizes > 1)) * np.maximum(groups.sizes - 1, 1)
    return _frequency(groups) * moves[groups.owners]
