"""python -m skipnet vision evaluate"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from runkit.cli.command import Options
from runkit.cli.console import table
from runkit.errors import UserError
from skipnet.vision.inference.results import Figures


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Measure the accuracy, size and speed of a run or of a pretrained model."""

    TO_SAVE_MEMORY = "lower --batch-size"

    data: str
    """Class folders, a folder that holds val/, or a tensorflow-datasets name."""
    run: Path | None = None
    model: str | None = None
    """A float ONNX file, a Hugging Face name or a model's folder."""
    preprocessing: str | None = None
    """For an ONNX file that does not state it: imagenet, signed, unit, bytes, or a TOML file."""
    dense: bool = False
    """Measure the model as the run was given it, or after fine-tuning if its head is new."""
    engine: Literal["onnx", "jax"] = "onnx"
    batch_size: int = 8


def main(flags: Flags) -> Figures:
    if (flags.run is None) == (flags.model is None) or (flags.dense and not flags.run):
        raise UserError("give either --model NAME or --run RUN; --dense needs a run")
    from skipnet.vision.inference.evaluation import evaluate
    from skipnet.vision.inference.runs import CompressedRun, load_model

    run = flags.run and CompressedRun.open(flags.run)
    model = str(flags.model) if not run else run.dense() if flags.dense else run.directory.path
    if flags.preprocessing:
        model = load_model(flags.run or str(flags.model), flags.preprocessing)
    return evaluate(model, flags.data, engine=flags.engine, batch_size=flags.batch_size)


def describe(result: Figures) -> str:
    return table({key: {"value": value} for key, value in result.items()})
