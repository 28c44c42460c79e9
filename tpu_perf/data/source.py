"""A split's files, from the user's folder or from the official archives."""

from collections.abc import Container, Sequence
from pathlib import Path

from runkit.errors import UserError
from tpu_perf.data.collection import COLLECTIONS, find_npz_root, npz_files, split_folder
from tpu_perf.data.download import download


def find_files(
    data: str | Path | None,
    collection: str,
    splits: Sequence[str],
    *,
    optional: Container[str] = (),
) -> list[list[Path]]:
    """The files of each split. With no `data`, they are downloaded."""
    if collection not in COLLECTIONS:
        raise UserError(f"{collection}: no such collection; choose from {', '.join(COLLECTIONS)}")
    root = download(collection, splits) if data is None else find_npz_root(Path(data))
    found = []
    for split in splits:
        folder = split_folder(root, collection, split)
        found.append(npz_files(folder))
        if split not in optional and not found[-1]:
            raise UserError(f"{folder}: no .npz files; this data has no {collection} {split} split")
    return found
