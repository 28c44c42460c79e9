"""A run directory: its finished models, and the stages on the way to them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runkit.errors import UserError
from runkit.files import replacing
from runkit.hosts import on_leader
from runkit.rundir import MANIFEST, Record, RunDirectory
from skipnet.vision.classifier import ONNX_FILE
from skipnet.vision.export import to_onnx
from skipnet.vision.model import Model
from skipnet.vision.pretrained import load_pretrained

SYSTEM = "skipnet.vision"
_MODEL, _DENSE = "model.safetensors", "dense.safetensors"


@dataclass(frozen=True)
class CompressedRun:
    directory: RunDirectory

    @classmethod
    def open(cls, path: str | Path) -> "CompressedRun":
        run = cls(RunDirectory.open(Path(path).expanduser(), SYSTEM))
        if run.directory.summary() is None:
            raise UserError(f"{path}: is unfinished; run its compress command again")
        return run

    @property
    def onnx(self) -> Path:
        return self.directory.path / ONNX_FILE

    def model(self) -> Model:
        return Model.load(self.directory.path / _MODEL)

    def dense(self) -> Model:
        """What was compressed: the starting model, fine-tuned if the classes were new."""
        return Model.load(self.directory.path / _DENSE)

    def stage(self, name: str, make: Callable[[RunDirectory], Model], trains: bool) -> Model:
        """What `make` gives, which is called only if an earlier process has not finished it."""
        stage = self.directory.scratch.stage(name)

        def save() -> None:
            make(stage).save(stage.path / _MODEL)

        if stage.summary() is None:
            began, earlier = time.perf_counter(), sum(r["seconds"] for r in stage.read_log()[-1:])
            (save if trains else on_leader(save))()
            stage.finish({"seconds": earlier + time.perf_counter() - began})
            stage.drop_training_state()
        # Read back even when fresh: the layout of arrays in memory changes the order of sums.
        return Model.load(stage.path / _MODEL)

    @on_leader
    def noted(self, name: str, measure: Callable[[], Record]) -> Record:
        """A measurement, taken once."""
        stage = self.directory.scratch.stage(name)
        if (record := stage.summary()) is None:
            began = time.perf_counter()
            stage.finish(record := measure() | {"seconds": time.perf_counter() - began})
        return record

    def seconds(self, name: str) -> float:
        return (self.directory.scratch.stage(name).summary() or {}).get("seconds", 0)

    def finish(self, dense: Model, model: Model, summary: Record) -> None:
        dense.save(self.directory.path / _DENSE)
        model.save(self.directory.path / _MODEL)
        with replacing(self.onnx) as partial:
            partial.write_bytes(to_onnx(model))
        self.directory.finish(summary)
        for path in self.directory.path.glob(f"stages/*/{_MODEL}"):
            path.unlink()


def is_run(name: str | Path) -> bool:
    return (Path(name).expanduser() / MANIFEST).is_file()


def load_model(name: str | Path) -> Model:
    """A Hugging Face name, a model's folder, a run, or one of a run's two model files."""
    if Path(name).expanduser().is_file():
        return Model.load(Path(name).expanduser())
    if is_run(name):
        return CompressedRun.open(name).model()
    return Model(*load_pretrained(name))
