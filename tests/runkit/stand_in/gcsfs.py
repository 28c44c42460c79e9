"""Stands in for gcsfs, with no network. As in a bucket, there are objects and no real folders."""

import os
from pathlib import Path
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem


def stored(path=""):
    return Path(os.environ["TEST_BUCKETS"], quote(GCSFileSystem._strip_protocol(path), safe=""))


def objects():
    return sorted(unquote(file.name) for file in stored().iterdir())


class GCSFileSystem(AbstractFileSystem):
    protocol = "gs", "gcs"

    def info(self, path, **_):
        name = self._strip_protocol(path)
        if stored(name).is_file():
            stat = stored(name).stat()
            return {"name": name, "type": "file", "size": stat.st_size, "mtime": stat.st_mtime}
        if "/" in name and not any(key.startswith(f"{name}/") for key in objects()):
            raise FileNotFoundError(name)
        return {"name": name, "type": "directory", "size": 0}

    def ls(self, path, detail=True, **_):
        name = self.info(path)["name"]
        depth, inside = (
            name.count("/") + 2,
            (x for x in objects() if f"{x}/".startswith(f"{name}/")),
        )
        names = sorted({"/".join(key.split("/")[:depth]) for key in inside})
        return list(map(self.info, names)) if detail else names

    def _open(self, path, mode="rb", **_):
        return stored(path).open(mode)

    def mv(self, source, target, **_):
        stored(source).replace(stored(target))

    def rm_file(self, path):
        stored(path).unlink(missing_ok=True)
