"""Arrays with a JSON note, in one safetensors file, so that no crash can separate them."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from runkit.distributed.hosts import on_leader
from runkit.errors import UserError
from runkit.storage.files import replacing


def name_of(path: Any) -> str:
    """Of a tree's leaf, in the file."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


@on_leader
def save_tensors(path: Path, tree: Any, label: str, note: Any) -> None:
    # safetensors writes an array's memory as it lies.
    leaves = jax.tree.leaves_with_path(tree)
    arrays = {name_of(key): np.asarray(leaf, order="C") for key, leaf in leaves}
    with replacing(path) as partial:
        partial.write_bytes(save(arrays, {label: json.dumps(note)}))


@on_leader
def load_tensors(
    path: Path, label: str, only: Container[str] | None = None
) -> tuple[dict[str, np.ndarray], Any]:
    """The arrays by name, and the note."""
    try:
        with safe_open(path, "numpy") as file:
            note, names = json.loads(file.metadata()[label]), file.keys()
            return {n: file.get_tensor(n) for n in names if only is None or n in only}, note
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path}: damaged, or not written by a run ({error!r}); restore it"
        ) from None
