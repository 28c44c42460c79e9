"""Keeps traced programs between commands, in the folder that RUNKIT_TRACES names.

JAX's own cache spares a program's compilation, but finds it only by tracing and lowering it again,
which for a deep model takes seconds.
"""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from runkit import backend
from runkit.storage.files import write_to_cache

FORMAT = "traced-1"
_LIBRARIES = "jax", "jaxlib", "flax", "numpy"


def keepable[T](record: type[T]) -> type[T]:
    """Lets a `traced_once` function return this named tuple."""
    name = f"{record.__module__}.{record.__qualname__}"
    jax.export.register_namedtuple_serialization(record, serialized_name=name)
    return record


def traced_once[F: Callable](function: F) -> F:
    """Goes under `jax.jit`. The function may depend only on its arguments and its package's code,
    and the `repr` of a static argument must tell all about it."""

    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        if not (folder := os.environ.get("RUNKIT_TRACES")) or jax.device_count() > 1:
            return function(*arguments, **keywords)
        leaves, tree = jax.tree.flatten((arguments, keywords))
        traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

        def of_arrays(*arrays: jax.Array) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(traced, arrays, strict=True))
            positional, named = jax.tree.unflatten(tree, given.values())
            return function(*positional, **named)

        kinds = [jax.typeof(leaf) if i in traced else leaf for i, leaf in enumerate(leaves)]
        path = Path(folder, f"{function.__name__}-{_key(function, tree, kinds)}")
        if (program := _read(path)) is None:
            blob = jax.export.export(jax.jit(of_arrays))(*traced.values()).serialize()
            write_to_cache(path, [hashlib.sha256(blob).digest(), blob])
            # As it will be read, so that JAX's cache knows it the next time.
            program = jax.export.deserialize(blob)
        return program.call(*traced.values())

    return wrapped  # type: ignore[return-value]


def _key(function: Callable, *signature: object) -> str:
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    setting = FORMAT, versions, jax.config.values, jax.devices()[0].device_kind, backend.current()
    packages = (module.partition(".")[0] for module in (function.__module__, __name__))
    code = function.__module__, *map(_source_digest, packages)
    return hashlib.sha256(repr((setting, code, signature)).encode()).hexdigest()[:32]


@functools.cache
def _source_digest(package: str) -> str:
    files = sorted(Path(sys.modules[package].__path__[0]).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _read(path: Path) -> jax.export.Exported | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return jax.export.deserialize(bytearray(stored[32:]))
    return None
