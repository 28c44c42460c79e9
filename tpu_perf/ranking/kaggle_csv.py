"""The submission format of Kaggle's "Fast or Slow? Predict AI Model Runtime"."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from runkit.errors import UserError
from runkit.storage.files import replacing, within_limit
from runkit.storage.outputs import head_of
from tpu_perf.data.collection import COLLECTIONS, kind_of

TILE_ENTRIES = 5
HEADER = "ID", "TopConfigs"
_ID = re.compile(rf"(?:{'|'.join(COLLECTIONS)}):[\w.-]+", re.IGNORECASE)


def sample_id(collection: str, name: str) -> str:
    return f"{collection}:{name}"


def collection_of(identifier: str) -> str:
    return identifier.rpartition(":")[0]


def read_sample_ids(path: Path) -> list[str]:
    """IDs are known by their form, so separators, quotes and extra rows do not matter."""
    found = _ID.findall(within_limit(path).read_text(encoding="utf-8", errors="replace"))
    if not found:
        raise UserError(f"{path}: holds no IDs like tile:xla:NAME; use Kaggle's file, in UTF-8")
    return list(dict.fromkeys(identifier.lower() for identifier in found))


def is_submission(path: Path) -> bool:
    return head_of(path).startswith(",".join(HEADER).encode())


def write_submission(path: Path, rankings: Mapping[str, np.ndarray]) -> None:
    """`rankings` maps each ID to its row numbers, fastest first."""
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(HEADER)
        for identifier, ranking in rankings.items():
            entries = ranking[:TILE_ENTRIES] if kind_of(identifier) == "tile" else ranking
            writer.writerow([identifier, ";".join(map(str, entries.tolist()))])
