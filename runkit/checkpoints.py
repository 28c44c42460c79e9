"""The newest training state of a run, kept by Orbax."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from runkit.step import TrainState


class Checkpoints:
    """Saves in the background. The previous checkpoint goes only when the new one is whole."""

    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, step: int, state: TrainState, position: dict[str, Any]) -> None:
        # On CPU a host view shares the buffers that the next step is given to overwrite.
        snapshot = jax.tree.map(lambda leaf: leaf.copy(), jax.device_get(state))
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(snapshot), position=ocp.args.JsonSave(position)
        )
        self._manager.save(step, args=items)

    def restore(self, like: TrainState) -> tuple[TrainState, dict[str, Any]] | None:
        step = self._manager.latest_step()
        if step is None:
            return None
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(like), position=ocp.args.JsonRestore()
        )
        restored = self._manager.restore(step, args=items)
        return restored["state"], restored["position"]

    def close(self) -> None:
        self._manager.close()
