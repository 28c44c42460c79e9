"""The newest training state of a run, kept by Orbax on the leader."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from runkit.distributed.hosts import on_leader
from runkit.storage.files import remove, write_failure
from runkit.storage.paths import delete_from_bucket, in_bucket, write_back
from runkit.training.step import TrainState

LAST_UPLOADED = "_CHECKPOINT_METADATA"
"""A bucket cannot rename a folder, so a checkpoint there is whole once it has this file."""


class Checkpoints:
    """Saves in the background. The previous checkpoint goes only when the new one is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future | None = None

    def __enter__(self) -> Self:
        # Orbax logs a traceback from each of its threads for the failure that it also raises.
        self._log_level = logging.getLogger("absl").level
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if "_manager" in vars(self):
                with self._writing():
                    self._wait_for_upload()
                    self._manager.close()
        finally:
            logging.getLogger("absl").setLevel(self._log_level)

    @on_leader
    def save(self, step: int, state: TrainState, position: dict[str, Any]) -> None:
        # On CPU a host view shares the buffers that the next step is given to overwrite.
        snapshot = jax.tree.map(lambda leaf: leaf.copy(), jax.device_get(state))
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(snapshot), position=ocp.args.JsonSave(position)
        )
        with self._writing():
            self._wait_for_upload()
            earlier = self._manager.all_steps()
            if self._manager.save(step, args=items) and in_bucket(self._folder):
                self._upload = self._uploader.submit(self._write_back, step, earlier)

    def _write_back(self, step: int, earlier: Iterable[int]) -> None:
        self._manager.wait_until_finished()
        files = filter(Path.is_file, (self._folder / str(step)).rglob("*"))
        for file in sorted(files, key=lambda file: file.name == LAST_UPLOADED):
            write_back(file)
        for old in earlier:
            delete_from_bucket(self._folder / str(old))

    def _wait_for_upload(self) -> None:
        if self._upload:
            self._upload.result()

    def restore(self, like: TrainState) -> tuple[TrainState, dict[str, Any]] | None:
        if found := self._latest(like):
            return jax.tree.unflatten(jax.tree.structure(like), found[0]), found[1]
        return None

    @on_leader
    def _latest(self, like: TrainState) -> tuple[list, dict[str, Any]] | None:
        if (step := self._manager.latest_step()) is None:
            return None
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(like), position=ocp.args.JsonRestore()
        )
        restored = self._manager.restore(step, args=items)
        return jax.tree.leaves(restored["state"]), restored["position"]

    @cached_property
    def _manager(self) -> ocp.CheckpointManager:
        self._folder.mkdir(parents=True, exist_ok=True)
        for saved in self._folder.iterdir() if in_bucket(self._folder) else ():
            if not (saved / LAST_UPLOADED).exists():
                remove(saved)
        alone = ocp.options.MultiprocessingOptions(active_processes={0})
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, create=False, multiprocessing_options=alone
        )
        return ocp.CheckpointManager(self._folder.resolve(), options=options)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore's are ValueErrors.
            raise write_failure(self._folder, error) from None
