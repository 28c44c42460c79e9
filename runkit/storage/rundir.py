"""The run directory: what was asked for, the best weights, the metrics log and the result."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from filelock import FileLock, Timeout

from runkit.distributed.hosts import on_leader, together
from runkit.errors import UserError
from runkit.stopwatch import Stopwatch
from runkit.storage.files import read_json, remove, replacing, write_json
from runkit.storage.paths import LOCK, PARTIAL_SUFFIX, local_path
from runkit.storage.tensor_file import load_tensors, name_of, save_tensors

FORMAT = 1
MANIFEST = "run.json"
BUDGET = {"steps", "max_minutes"}

type Record = dict[str, Any]


@dataclass(frozen=True)
class RunDirectory:
    """Holds no absolute path, so it can be moved or copied. It is on the leader's disk."""

    path: Path
    description: Record
    """The system's own account of the run: enough to rebuild its model."""

    @classmethod
    def open(cls, path: str | Path, system: str) -> "RunDirectory":
        """A stored run of this system. Anything else at `path` is a `UserError`."""
        return cls(path := local_path(path), _description_in(path, system))

    @classmethod
    @contextmanager
    def claim(
        cls,
        path: Path,
        system: str,
        description: Record,
        *,
        defaults: Record | None = None,
        extend: bool = False,
    ) -> Iterator["RunDirectory"]:
        """Start the described run in `path`, or reopen it, and keep other processes out.

        Args:
            path: The run directory.
            system: Whose run it is.
            description: Everything that the result depends on.
            defaults: Stands in for whatever an older release left out of its description.
            extend: Whether the description may give the stored run a larger budget.

        Raises:
            UserError: If `path` holds other files or another run, or is in use.
        """
        manifest = {"format": FORMAT, "system": system, "description": description}
        with together(), ExitStack() as held:
            _start(path := local_path(path), manifest, held)
            run = cls.open(path, system)
            changes = dict(_differences(run.description, description, defaults or {}))
            if extend and changes and changes.keys() <= BUDGET:
                run._extend(manifest, {key: new for key, (_, new) in changes.items()})
                run = cls.open(path, system)
            elif changes:
                listed = ", ".join(
                    f"{key} was {old}, now {new}" for key, (old, new) in changes.items()
                )
                raise UserError(f"{path}: holds a different run ({listed}); choose another --out")
            yield run

    @on_leader
    def _extend(self, manifest: Record, budget: Record) -> None:
        if not (self.checkpoints.is_dir() and (log := self.read_log())):
            raise UserError(f"{self.path}: has no checkpoint to extend; use --init-from instead")
        spent = {"steps": log[-1]["step"], "max_minutes": log[-1]["seconds"] / 60}
        limits = {key: limit for key, limit in budget.items() if limit is not None}
        if not limits or any(limit <= spent[key] for key, limit in limits.items()):
            raise UserError(
                f"{self.path}: has trained for {spent['steps']} steps and "
                f"{spent['max_minutes']:.2f} minutes; to extend it, give a larger total"
            )
        remove(self._summary)
        write_json(self.path / MANIFEST, manifest)

    def stage(self, name: str) -> "RunDirectory":
        """For a run that trains more than once."""
        return RunDirectory(self.path / "stages" / name, self.description)

    def once[R: Mapping[str, Any]](
        self, work: Callable[[], R], valid: Callable[[R], bool] = lambda _: True
    ) -> R:
        """The stored result of this run or stage. `work` makes it, unless a `valid` one is there.

        A result with no "seconds" is given those that `work` took, in earlier processes too.
        """
        if (stored := cast(R | None, self.summary())) is not None and valid(stored):
            return stored
        earlier = sum(record["seconds"] for record in self.read_log()[-1:])
        with Stopwatch() as watch:
            result = work()
        self.finish({"seconds": earlier + watch.seconds + watch.compile_seconds, **result})
        return cast(R, self.summary())

    @property
    def scratch(self) -> "RunDirectory":
        """Holds what the run replaces or deletes as it goes: the run's own folder, unless
        RUNKIT_SCRATCH names another. On Google Drive, deleted files still use up the quota."""
        root = os.environ.get("RUNKIT_SCRATCH")
        if not root or self.path.is_relative_to(root) or self.checkpoints.exists():
            return self
        identity = json.dumps([str(self.path.resolve()), self.description], sort_keys=True)
        return RunDirectory(
            Path(root, hashlib.sha256(identity.encode()).hexdigest()[:16]), self.description
        )

    @on_leader
    def keep_results(self) -> None:
        """Copy the best weights and the logs from `scratch`."""
        if (scratch := self.scratch) is not self:
            for file in (scratch.weights, scratch._log, *scratch.tensorboard.glob("*")):
                with replacing(self.path / file.relative_to(scratch.path)) as partial:
                    shutil.copyfile(file, partial)

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def curves(self) -> Path:
        return self.path / "curves.png"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def weights(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def _log(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def _summary(self) -> Path:
        return self.path / "summary.json"

    def save_best(self, params: Any, record: Record) -> None:
        save_tensors(self.weights, params, "record", record)

    @on_leader
    def best_record(self) -> Record | None:
        return load_tensors(self.weights, "record", ())[1] if self.weights.exists() else None

    @on_leader
    def best_arrays(self) -> dict[str, np.ndarray]:
        if not self.weights.exists():
            raise UserError(f"{self.path}: no weights yet; run its train command again to resume")
        return load_tensors(self.weights, "record")[0]

    def best_params(self, like: Any) -> Any:
        """The best weights, in the tree structure of `like`."""
        arrays = self.best_arrays()
        expected = {name_of(key): leaf.shape for key, leaf in jax.tree.leaves_with_path(like)}
        if expected != {name: array.shape for name, array in arrays.items()}:
            raise UserError(f"{self.weights}: does not fit the model in {MANIFEST}; restore both")
        return jax.tree.map_with_path(lambda key, _: arrays[name_of(key)], like)

    @on_leader
    def drop_training_state(self, *, keep_best: bool = False) -> None:
        """For a finished stage. Its best weights go too if its result is kept in another form."""
        remove(self.checkpoints)
        if not keep_best:
            remove(self.weights)

    @on_leader
    def write_log(self, records: list[Record]) -> None:
        with replacing(self._log) as partial:
            partial.write_text("".join(json.dumps(record) + "\n" for record in records))

    @on_leader
    def read_log(self) -> list[Record]:
        lines = self._log.read_bytes().splitlines() if self._log.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise UserError(f"{self._log}: damaged ({error}); restore or delete it") from None

    @on_leader
    def finish(self, summary: Mapping[str, Any]) -> None:
        write_json(self._summary, summary)
        if (scratch := self.scratch) is not self:
            remove(scratch.path)

    @on_leader
    def summary(self) -> Record | None:
        """The result of a finished run."""
        fix = "restore it, or delete it and run the training command again"
        return read_json(self._summary, fix) if self._summary.exists() else None


@on_leader
def _description_in(path: Path, system: str) -> Record:
    if not (path / MANIFEST).is_file():
        raise UserError(f"{path}: not a run directory (no {MANIFEST}); give train's --out")
    manifest = read_json(path / MANIFEST)
    if (version := manifest["format"]) != FORMAT:
        raise UserError(f"{path}: has format {version}; this release reads {FORMAT}; upgrade")
    owner, description = manifest["system"], manifest["description"]
    if not isinstance(description, dict):
        raise UserError(f"{path / MANIFEST}: damaged (it describes no run); restore it")
    if owner != system:
        raise UserError(f"{path}: a {owner} run, not a {system} run")
    return description


@on_leader
def _start(path: Path, manifest: Record, held: ExitStack) -> None:
    """Adds the directory's lock to `held`."""
    ours = {LOCK, MANIFEST + PARTIAL_SUFFIX}
    entries = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if MANIFEST not in entries and entries - ours:
        raise UserError(f"{path}: holds other files; choose a new or empty --out")
    path.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(path / LOCK).acquire(blocking=False))
    except Timeout:
        raise UserError(f"{path}: another process is training here; choose another --out") from None
    if not (path / MANIFEST).exists():
        write_json(path / MANIFEST, manifest)


def _differences(stored: Record, asked: Record, defaults: Record) -> Iterator[tuple[str, tuple]]:
    for key, new in asked.items():
        old = stored.get(key, defaults.get(key))
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, defaults.get(key) or {})
        elif old != new:
            yield key, (old, new)
