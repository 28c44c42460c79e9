"""The newest training state of a run, kept by Orbax on the leader."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from runkit.distributed.hosts import on_leader
from runkit.storage.files import write_failure
from runkit.training.step import TrainState


class Checkpoints:
    """Saves in the background. The previous checkpoint goes only when the new one is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> Self:
        # Orbax logs a traceback from each of its threads for the failure that it also raises.
        self._log_level = logging.getLogger("absl").level
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if "_manager" in vars(self):
                with self._writing():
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
            self._manager.save(step, args=items)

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
