"""Numbering of distinct values, with Arrow's hash table: linear time where np.unique sorts."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int, Shaped


class Distinct(NamedTuple):
    ids: Int[np.ndarray, " rows"]
    """Equal rows share a number. Numbers count from 0, in order of first appearance."""
    examples: Int[np.ndarray, " distinct"]
    """One row that has each number."""


def distinct(rows: Shaped[np.ndarray, "rows ..."]) -> Distinct:
    width = rows.itemsize * math.prod(rows.shape[1:])
    if rows.size == 0:
        return Distinct(np.zeros(len(rows), np.int32), np.zeros(min(len(rows), 1), np.int32))
    kind = pa.uint64() if width == 8 else pa.binary(width)
    values = pa.py_buffer(np.ascontiguousarray(rows))
    encoded = pa.Array.from_buffers(kind, len(rows), [None, values]).dictionary_encode()
    ids = np.frombuffer(encoded.indices.buffers()[1], np.int32, len(rows))
    examples = np.empty(len(encoded.dictionary), np.int32)
    examples[ids] = np.arange(len(rows), dtype=np.int32)
    return Distinct(ids, examples)


def mean_by_id(values: np.ndarray, ids: Int[np.ndarray, " rows"]) -> np.ndarray:
    """Merges repeats. Unlike a minimum, a mean does not favour what was measured most often."""
    return np.bincount(ids, values) / np.bincount(ids)
