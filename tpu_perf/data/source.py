"""A split's files, from the user's folder or from the official archives."""

import hashlib
import os
import shutil
import tarfile
import urllib.request
from collections.abc import Container, Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath

from filelock import FileLock
from tqdm import tqdm

from runkit.cli.console import progress_bar, say
from runkit.errors import UserError
from runkit.storage.paths import PARTIAL_SUFFIX, cache_root, local_path
from tpu_perf.data.collection import COLLECTIONS, find_npz_root, npz_files, slug, split_folder

OFFICIAL_URL = "https://storage.googleapis.com/download.tensorflow.org/data/tpu_graphs/v0"
TIMEOUT_SECONDS = 60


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
    root = _download(collection, splits) if data is None else find_npz_root(local_path(data))
    found = []
    for split in splits:
        folder = split_folder(root, collection, split)
        found.append(npz_files(folder))
        if split not in optional and not found[-1]:
            raise UserError(f"{folder}: no .npz files; this data has no {collection} {split} split")
    return found


def _download(collection: str, splits: Sequence[str]) -> Path:
    """Fetch the splits that are not in the cache yet, and return the `npz` folder holding them."""
    base = os.environ.get("TPUGRAPHS_URL", OFFICIAL_URL).rstrip("/")
    root = cache_root() / "downloads" / hashlib.sha256(base.encode()).hexdigest()[:8] / "npz"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        folders = {
            f"{base}/npz_{slug(collection)}_{split}.tar": split_folder(root, collection, split)
            for split in splits
        }
        try:
            sizes = {url: _size(url) for url, folder in folders.items() if not folder.exists()}
            if sizes:
                total = tqdm.format_sizeof(sum(sizes.values()), "B")
                say(f"downloading {total} of {collection} from {base} into {root}")
            for url, size in sizes.items():
                archive = root / (PurePosixPath(url).name + PARTIAL_SUFFIX)
                _fetch(url, size, archive)
                _unpack(archive, folders[url])
        except (OSError, HTTPException, tarfile.TarError) as error:
            raise UserError(
                f"{base}: could not download {collection} ({error}); "
                "run again to resume, or give a local copy with --data"
            ) from None
    return root


def _size(url: str) -> int:
    request = urllib.request.Request(url, method="HEAD")
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        if "Content-Length" not in response.headers:
            raise OSError("the server does not give the archive's size")
        return int(response.headers["Content-Length"])


def _fetch(url: str, size: int, archive: Path) -> None:
    """Continue `archive` from where an earlier attempt stopped."""
    have = archive.stat().st_size if archive.exists() else 0
    if have == size:
        return
    headers = {"Range": f"bytes={have}-"} if 0 < have < size else {}
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        have = have if response.status == HTTPStatus.PARTIAL_CONTENT else 0
        bar = progress_bar(desc=archive.stem, total=size, initial=have, unit="B", unit_scale=True)
        with bar, archive.open("ab" if have else "wb") as file:
            while chunk := response.read(1 << 20):
                bar.update(file.write(chunk))
    if archive.stat().st_size != size:
        raise OSError(f"the connection closed after {archive.stat().st_size:,} of {size:,} bytes")


def _unpack(archive: Path, folder: Path) -> None:
    """`folder` appears only when it is complete. Members land in it whatever path they name."""
    unfinished = folder.with_name(folder.name + PARTIAL_SUFFIX)
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                if member.isfile() and name.endswith(".npz") and (data := tar.extractfile(member)):
                    with (unfinished / name).open("wb") as file:
                        shutil.copyfileobj(data, file)
    except tarfile.TarError:
        archive.unlink()
        raise
    unfinished.rename(folder)
    archive.unlink()
