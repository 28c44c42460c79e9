"""python -m skipnet vision predict"""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from runkit.cli.command import Options, Result
from runkit.errors import UserError
from runkit.storage.paths import local_path


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Name what images show."""

    images: Positional[tuple[Path, ...]]
    """Files, or folders to search."""
    run: Path | None = None
    """A run, or its model.onnx."""
    model: str | None = None
    """A float ONNX file, a Hugging Face name or a model's folder, run in float32."""
    preprocessing: str | None = None
    """For an ONNX file that does not state it: imagenet, signed, unit, bytes, or a TOML file."""
    top: int = 5
    """How many classes to give for each image."""


def main(flags: Flags) -> Result:
    if (flags.run is None) == (flags.model is None):
        raise UserError("give either --run RUN or --model NAME")
    from skipnet.vision.data.reading import image_files
    from skipnet.vision.inference.classifier import Classifier

    paths = map(local_path, flags.images)
    files = [file for path in paths for file in (image_files(path) if path.is_dir() else [path])]
    if not files:
        raise UserError("found no images; give image files, or folders that hold some")
    if flags.run:
        classifier = Classifier.open(flags.run)
    else:
        from skipnet.vision.inference.runs import load_model
        from skipnet.vision.quantisation.export import to_onnx

        classifier = Classifier.of_onnx(to_onnx(load_model(str(flags.model), flags.preprocessing)))
    predictions = [
        {"file": str(file), "label": top[0].label, "top": [guess._asdict() for guess in top]}
        for file, top in zip(files, classifier.predict(files, flags.top), strict=True)
    ]
    return {"predictions": predictions}


def describe(result: Result) -> str:
    return "\n".join(
        f"{found['file']}: "
        + "; ".join("{label} {probability:.0%}".format(**guess) for guess in found["top"])
        for found in result["predictions"]
    )
