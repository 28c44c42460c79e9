"""Which essays train, which validate, and which are kept for the test."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from runkit.errors import UserError
from runkit.storage.files import read_text
from skipnet.essays.data.reading import Essays
from skipnet.tables import Table

FOLDS = 5
_PART_OF_FOLD = np.array([0, 1, 0, 2, 0])


class Split(NamedTuple):
    """Rows of the file."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def random_split(essays: Essays, seed: int) -> Split:
    """60/20/20."""
    parts = _PART_OF_FOLD[fold_numbers(essays, seed)]
    return Split(*(np.flatnonzero(parts == part) for part in range(3)))


def fold_numbers(essays: Essays, seed: int) -> np.ndarray:
    """Equal folds within each prompt and score, whatever the rows' order. Copies stay together."""
    _, first, copy_of = np.unique(essays.digests(), return_index=True, return_inverse=True)
    prompts = np.unique(essays.prompts[first], return_inverse=True)[1]
    scores = essays.scores[first]
    shuffled = np.random.default_rng(seed).permutation(len(first))
    order = np.lexsort([shuffled, scores[:, 0], *np.isnan(scores).T, prompts])
    return np.argsort(order)[copy_of] % FOLDS


def listed_split(table: Table, id_column: str | None, folder: Path, fold: int) -> Split:
    """By lists of ids named as Taghipour and Ng's are."""
    ids = table.column(id_column or ("id" if table.has("id") else "essay_id"))
    paths = [folder / f"fold_{fold}_{part}_ids.txt" for part in ("train", "dev", "test")]
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path}: missing; give the lists' folder as --folds, or --fold None")
    split = Split(*(np.flatnonzero(np.isin(ids, read_text(path).split())) for path in paths))
    rows, counts = np.unique(np.concatenate(split), return_counts=True)
    if len(twice := rows[counts > 1]):
        raise UserError(f"{folder}: fold {fold} lists {ids[twice[0]]} in two parts; keep one")
    return split
