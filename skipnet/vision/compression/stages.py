"""Stores each stage's model or measurement, so that a resumed run does not make it again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import cast

from runkit.cli.console import say
from runkit.distributed.hosts import on_leader
from runkit.errors import UserError
from runkit.storage.files import remove
from runkit.storage.rundir import RunDirectory
from skipnet.vision.inference.runs import MODEL_FILE
from skipnet.vision.model.checkpoint import Model

type MakeModel = Callable[[RunDirectory], Model]


@dataclass
class Stages:
    run: RunDirectory
    eval_key: str
    """The fingerprint of the evaluation set."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Of each stage so far, as it was stored, so that a resumed run divides its budget alike."""

    def model(self, name: str, make: MakeModel, trains: bool = False) -> Model:
        """What `make` gives. Every host calls it if it `trains`, and otherwise only the leader."""
        self._drop_if_damaged(stage := self.run.scratch.stage(name), has_model=True)

        def save() -> dict[str, float]:
            make(stage).save(stage.path / MODEL_FILE)
            return {}

        self.seconds[name] = stage.once(save if trains else on_leader(save))["seconds"]
        stage.drop_training_state()
        # Read back even when fresh: the layout of arrays in memory changes the order of sums.
        return Model.load(stage.path / MODEL_FILE)

    def measured[R: Mapping](self, name: str, work: Callable[[], R], val: bool = True) -> R:
        """What `work` gives. If it reads `val`, it is called again when those images change."""
        on = self.eval_key if val else None
        self._drop_if_damaged(stage := self.run.scratch.stage(name), has_model=False)
        # The first time stands, since the time budget has already been divided by it.
        timed = {"seconds": stored["seconds"]} if (stored := stage.summary()) else {}
        result: dict = stage.once(
            on_leader(lambda: {**work(), "measured_on": on, **timed}),
            valid=lambda stored: stored.get("measured_on") == on,
        )
        self.seconds[name] = result["seconds"]
        return cast(R, {key: value for key, value in result.items() if key != "measured_on"})

    @on_leader
    def has_begun(self, name: str) -> bool:
        return self.run.scratch.stage(name).path.exists()

    @on_leader
    def drop_models(self) -> None:
        """For a finished run, which keeps only the stages' logs."""
        for path in self.run.path.glob(f"stages/*/{MODEL_FILE}"):
            remove(path)

    @on_leader
    def _drop_if_damaged(self, stage: RunDirectory, has_model: bool) -> None:
        """Drops the stage and all that came after it, so that they are made again."""
        try:
            if stage.summary() is not None and has_model:
                Model.load(stage.path / MODEL_FILE)
        except UserError:
            say(f"{stage.path}: is damaged or incomplete, so the run goes on from before it")
            for path in stage.path.parent.iterdir():
                if path.is_dir() and path.name not in self.seconds:
                    remove(path)
