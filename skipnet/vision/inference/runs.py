"""A run directory: its finished models, and the stages on the way to them."""

import shutil
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from runkit.cli.console import say
from runkit.distributed.hosts import on_leader
from runkit.errors import UserError
from runkit.storage.files import replacing
from runkit.storage.rundir import MANIFEST, Record, RunDirectory
from skipnet.vision.inference.classifier import ONNX_FILE
from skipnet.vision.inference.export import to_onnx
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.pretrained import load_pretrained

SYSTEM = "skipnet.vision"
_MODEL, _DENSE = "model.safetensors", "dense.safetensors"


class _Figures(BaseModel, strict=True):
    macs: int
    megabytes: float
    images_per_second: float
    top1: float | None = None
    top5: float | None = None


class _Summary(_Figures):
    """What commands read from summary.json."""

    dense: _Figures
    curve: list[_Figures]


class _Head(BaseModel, strict=True):
    kept: bool
    outputs: dict[str, int] | None


class _FingerprintedSummary(_Summary):
    """The first release wrote none of these."""

    measured_on: str
    given: _Figures
    head: _Head


@dataclass(frozen=True)
class CompressedRun:
    directory: RunDirectory

    @classmethod
    def open(cls, path: str | Path) -> "CompressedRun":
        run = cls(RunDirectory.open(Path(path).expanduser(), SYSTEM))
        if run.summary() is None:
            raise UserError(f"{path}: is unfinished; run its compress command again")
        return run

    @property
    def onnx(self) -> Path:
        return self.directory.path / ONNX_FILE

    def summary(self) -> Record | None:
        """None until the run has finished."""
        if (summary := self.directory.summary()) is not None:
            try:
                is_new = summary.keys() & {"measured_on", "given", "head"}
                (_FingerprintedSummary if is_new else _Summary).model_validate(dict(summary))
            except ValidationError as error:
                problem = error.errors()[0]
                raise UserError(
                    f"{self.directory.path / 'summary.json'}: damaged ({problem['loc'][0]}: "
                    f"{problem['msg']}); restore it, or delete it and run compress again"
                ) from None
        return summary

    def exported(self) -> bytes:
        if not self.onnx.is_file():
            raise UserError(f"{self.onnx}: missing; run its compress command again to write it")
        return self.onnx.read_bytes()

    def export(self, model: Model) -> bool:
        """Returns whether the file had to be written."""
        if (file := to_onnx(model)) == (self.onnx.is_file() and self.exported()):
            return False
        with replacing(self.onnx) as partial:
            partial.write_bytes(file)
        return True

    def model(self) -> Model:
        return Model.load(self.directory.path / _MODEL)

    def dense(self) -> Model:
        """The model as it was given, or with its new head after fine-tuning."""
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
    def noted(self, name: str, measure: Callable[[], Record], measured_on: str | None) -> Record:
        """A measurement, taken once for the images that have this fingerprint."""
        stage = self.directory.scratch.stage(name)
        record = stage.summary() or {}
        if not record or record.get("measured_on") != measured_on:
            began = time.perf_counter()
            found = measure() | {"measured_on": measured_on}
            # The first time stands, since the time budget has already been divided by it.
            seconds = record.get("seconds", time.perf_counter() - began)
            stage.finish(record := found | {"seconds": seconds})
        return {key: value for key, value in record.items() if key != "measured_on"}

    @on_leader
    def drop_if_damaged(self, name: str, earlier: Container[str], has_model: bool) -> None:
        """Drops the stage and all that came after it, so that they are made again."""
        stage = self.directory.scratch.stage(name)
        try:
            if stage.summary() is not None and has_model:
                Model.load(stage.path / _MODEL)
        except UserError:
            say(f"{stage.path}: is damaged or incomplete, so the run goes on from before it")
            for path in stage.path.parent.iterdir():
                if path.is_dir() and path.name not in earlier:
                    shutil.rmtree(path)

    @on_leader
    def has_begun(self, name: str) -> bool:
        return self.directory.scratch.stage(name).path.exists()

    def seconds(self, name: str) -> float:
        return (self.directory.scratch.stage(name).summary() or {}).get("seconds", 0)

    def finish(self, dense: Model, model: Model, summary: Record) -> None:
        dense.save(self.directory.path / _DENSE)
        model.save(self.directory.path / _MODEL)
        self.export(model)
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
