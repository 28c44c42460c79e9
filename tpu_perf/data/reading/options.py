"""Shrinks a node's layout from 72 bytes to one: its number among the layouts that node takes."""

import numpy as np
from jaxtyping import Float, Int, UInt8

from tpu_perf.data import schema
from tpu_perf.data.graph import LayoutOptions
from tpu_perf.data.reading.archive import Archive

MAX_OPTIONS = 64

# A layout's slots are the digits of a number in base 7, which float64 holds exactly.
_BASE = schema.MAX_RANK + 1
_PLACES = _BASE ** np.arange(schema.LAYOUT_SLOTS, dtype=np.int64)


def read_options(
    archive: Archive, nodes: Int[np.ndarray, " configurable"], rows: int
) -> tuple[LayoutOptions, UInt8[np.ndarray, "rows configurable"]]:
    """Stream `node_config_feat` into each node's options and each row's choice among them."""
    known = np.full((MAX_OPTIONS, len(nodes)), np.nan)
    counts = np.zeros(known.size, np.int64)
    choices = np.zeros((rows, len(nodes)), np.uint8)
    columns = np.arange(len(nodes)) * MAX_OPTIONS
    start = 0
    for chunk in archive.row_chunks("node_config_feat", (rows, len(nodes), schema.LAYOUT_SLOTS)):
        chosen = choices[start : start + len(chunk)]
        if not _choose(_keys(archive, chunk), known, chosen):
            raise archive.error(f"a node takes more than {MAX_OPTIONS} layouts, which is the limit")
        np.add.at(counts, (columns + chosen).ravel(), 1)
        start += len(chunk)

    taken = ~np.isnan(known.T)
    digits = (known.T[taken].astype(np.int64) + _PLACES.sum())[:, None] // _PLACES % _BASE
    frequency = (counts[taken.ravel()] / rows).astype(np.float32)
    sizes = taken.sum(axis=1, dtype=np.int32)
    return LayoutOptions(nodes, sizes, (digits - 1).astype(np.int8), frequency), choices


def _keys(archive: Archive, chunk: np.ndarray) -> Float[np.ndarray, "rows configurable"]:
    if not (chunk.min() >= -1 and chunk.max() < schema.MAX_RANK and (chunk == chunk.round()).all()):
        cause = "NaN" if np.isnan(chunk).any() else "a value that is not an axis from -1 to 5"
        raise archive.error(f"node_config_feat holds {cause}; repair or remove the file")
    keys = chunk.reshape(-1, schema.LAYOUT_SLOTS) @ _PLACES.astype(np.float64)
    return keys.reshape(chunk.shape[:2])


def _choose(keys: np.ndarray, known: np.ndarray, chosen: np.ndarray) -> bool:
    """Add each key's position in its column of `known` to `chosen`, recording new keys there."""
    unmatched = np.ones(keys.shape, bool)
    for option in known:
        new = np.flatnonzero(np.isnan(option) & unmatched.any(axis=0))
        option[new] = keys[unmatched[:, new].argmax(axis=0), new]
        unmatched &= keys != option
        if not unmatched.any():
            return True
        chosen += unmatched
    return False
