"""Scores from a model of the user's own, to evaluate, analyse or submit."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from runkit.errors import UserError
from runkit.storage.paths import local_path
from tpu_perf.data.collection import COLLECTIONS
from tpu_perf.data.reading.archive import open_archive
from tpu_perf.data.reading.npz import CONFIGS
from tpu_perf.jobs.scorer import Scores
from tpu_perf.ranking.kaggle_csv import collection_of, sample_id

type ScoreSource = str | Path | Mapping[str, np.ndarray]
"""By Kaggle ID, one score for each row of the graph's file; or an .npz file of the same."""


class OwnScores:
    def __init__(self, source: ScoreSource) -> None:
        if isinstance(source, Mapping):
            self.name, arrays = "the scores", source
        else:
            with open_archive(local_path(source)) as archive:
                arrays = {key: archive.numbers(key, (CONFIGS,)) for key in archive.names()}
            self.name = str(source)
        self._scores = {key.lower(): np.asarray(array, float) for key, array in arrays.items()}
        named = {collection_of(key) for key in self._scores}
        if not named or named - set(COLLECTIONS):
            raise UserError(
                f"{self.name}: every array must be named for its collection and graph, such as "
                "layout:xla:default:resnet50"
            )
        self.collections = sorted(named)

    def has(self, collection: str, name: str) -> bool:
        return sample_id(collection, name).lower() in self._scores

    def of(self, collection: str, name: str, rows: int) -> Scores:
        """A graph's scores, checked against its number of rows."""
        identifier = sample_id(collection, name)
        if not self.has(collection, name):
            raise UserError(f"{self.name}: no scores for {identifier}; score every graph")
        scores = self._scores[identifier.lower()]
        if scores.shape != (rows,) or not np.isfinite(scores).all():
            raise UserError(
                f"{self.name}: {identifier} needs a finite score for each of its file's {rows:,} "
                f"rows, and has {np.isfinite(scores).sum():,} in shape {scores.shape}"
            )
        return scores


def one_source(runs: object, scores: ScoreSource | None) -> OwnScores | None:
    """The user's scores, or None if the runs are to give them."""
    if bool(runs) == (scores is not None):
        raise UserError("give either --run or --scores")
    return None if scores is None else OwnScores(scores)
