"""A run directory and its finished models."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pydantic import TypeAdapter, ValidationError

from runkit.errors import UserError
from runkit.storage.files import replacing
from runkit.storage.paths import local_path
from runkit.storage.rundir import MANIFEST, RunDirectory
from skipnet.vision.inference.classifier import ONNX_FILE
from skipnet.vision.inference.results import Summary
from skipnet.vision.loading.onnx_file import load_onnx
from skipnet.vision.loading.pretrained import EXPORT, load_pretrained
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.quantisation.export import to_onnx

SYSTEM = "skipnet.vision"
PICKLES = ".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar"
MODEL_FILE, DENSE_FILE = "model.safetensors", "dense.safetensors"


@dataclass(frozen=True)
class CompressedRun:
    """What `compress` wrote. A method raises `UserError` if its file is missing or damaged."""

    directory: RunDirectory

    @classmethod
    def open(cls, path: str | Path) -> "CompressedRun":
        """Opens the run in `path`, and raises `UserError` unless it has finished."""
        run = cls(RunDirectory.open(path, SYSTEM))
        if run.summary() is None:
            raise UserError(f"{path}: is unfinished; run its compress command again")
        return run

    @property
    def onnx(self) -> Path:
        return self.directory.path / ONNX_FILE

    def summary(self) -> Summary | None:
        """The run's figures, or None until it has finished."""
        if (summary := self.directory.summary()) is None:
            return None
        later = {"given", "head", "measured_on"}
        excused = set() if summary.keys() & later else later
        try:
            TypeAdapter(Summary).validate_python(summary, strict=True)
        except ValidationError as error:
            if bad := [problem for problem in error.errors() if problem["loc"][0] not in excused]:
                raise UserError(
                    f"{self.directory.path / 'summary.json'}: damaged ({bad[0]['loc'][0]}: "
                    f"{bad[0]['msg']}); restore it, or delete it and run compress again"
                ) from None
        return cast(Summary, summary)

    def exported(self) -> bytes:
        """The contents of model.onnx."""
        if not self.onnx.is_file():
            raise UserError(f"{self.onnx}: missing; run its compress command again to write it")
        return self.onnx.read_bytes()

    def export(self, model: Model) -> bool:
        """Makes model.onnx hold `model`, and returns whether it had to be written."""
        if (file := to_onnx(model)) == (self.onnx.is_file() and self.exported()):
            return False
        with replacing(self.onnx) as partial:
            partial.write_bytes(file)
        return True

    def model(self) -> Model:
        """The compressed model."""
        return Model.load(self.directory.path / MODEL_FILE)

    def dense(self) -> Model:
        """The model as it was given, or with its new head after fine-tuning."""
        return Model.load(self.directory.path / DENSE_FILE)


def load_model(name: str | Path, preprocessing: str | None = None) -> Model:
    """Reads a pretrained or compressed CNN, which it downloads if need be.

    Args:
        name: A float ONNX file, a Hugging Face name, a model's folder, a run, or one of a run's
            safetensors files.
        preprocessing: For an ONNX file: imagenet, signed, unit, bytes, or a TOML file.

    Raises:
        UserError: If it cannot be found, is damaged, or has an operator that is not supported.
    """
    suffix = (path := local_path(name)).suffix.lower()
    if suffix in PICKLES and not path.is_dir():
        raise UserError(f"{path}: is a pickle, which can run code, so it is not opened; {EXPORT}")
    if suffix == ".onnx" and not path.is_dir():
        return load_onnx(path, preprocessing)
    if preprocessing:
        raise UserError(f"{name}: has its own preprocessing; drop --preprocessing")
    if path.is_file():
        return Model.load(path)
    if (path / MANIFEST).is_file():
        return CompressedRun.open(path).model()
    return load_pretrained(path)
