"""Cross-validation folds that never put one program on both sides."""

import re
from collections.abc import Iterable

import numpy as np

from runkit.errors import UserError
from tpu_perf.data.collection import kind_of


def program_of(collection: str, name: str) -> str:
    """A layout file is named for its program; a tile file is `<program>_<kernel's hash>`."""
    return re.sub(r"_-?[0-9a-f]+$", "", name) if kind_of(collection) == "tile" else name


def held_out_programs(programs: Iterable[str], folds: int, fold: int) -> list[str]:
    """The same for every seed, so that runs can be compared and ensembled."""
    names = sorted(set(programs))
    if len(names) < folds:
        raise UserError(f"--folds {folds} needs as many programs, and the data has {len(names)}")
    order = np.random.default_rng(0).permutation(len(names))
    return sorted(names[index] for index in order[fold::folds])
