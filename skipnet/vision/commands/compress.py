"""python -m skipnet vision compress"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import HostOptions, RecipeOptions
from runkit.cli.console import table
from runkit.errors import UserError
from runkit.settings import part_of
from skipnet.vision.inference.results import CompressResult, Figures
from skipnet.vision.settings import CompressSettings

SLOWER = 0.8
_SHOWN = ("top1", "top5", "macs", "megabytes", "images_per_second")


@dataclass(frozen=True, kw_only=True)
class Flags(CompressSettings, HostOptions, RecipeOptions):
    """Prune and quantise a CNN into RUN/model.onnx. The same command resumes a run."""

    TO_SAVE_MEMORY = "lower --batch-size, --calibration-images or --image-size, in a new --out"

    data: str | None = None
    """A folder with train/ and val/, each of class folders or of unlabelled images; one such
    folder; or a tensorflow-datasets name."""
    out: Path | None = None
    """The run directory."""
    judge: Path | None = None
    """With no --prune: class folders on which to judge, instead of a fifth of train/."""


def main(flags: Flags) -> CompressResult:
    if flags.data is None or flags.out is None:
        raise UserError("give --data, the images, and --out, the folder for the run")
    from skipnet.vision.compression.pipeline import compress

    return compress(part_of(flags, CompressSettings), flags.data, flags.out, judge=flags.judge)


def describe(result: CompressResult) -> str:
    rows: dict[str, Figures] = {"as given": result["given"]}
    if result["dense"] != result["given"]:
        rows["dense" if result["head"]["kept"] else "with a new head"] = result["dense"]
    rows["compressed"] = result
    keys = [key for key in _SHOWN if key in result]
    lines = [table({name: {key: row.get(key) for key in keys} for name, row in rows.items()})]
    if result["images_per_second"] < SLOWER * result["dense"]["images_per_second"]:
        lines.append("it is smaller but slower on this machine; for speed, give --speed-up instead")
    if "agreement" in result and "top1" not in result:
        lines.append(f"it gives the same answer on {result['agreement']:.1f}% of val/")
    if "loss" in result:
        lines.append(
            "judged by {judged_by} on {judged_images} held-out images, it loses {loss:.1f} points, "
            "and at most {loss_bound:.1f}".format(**result)
        )
    return "\n".join([*lines, f"the model is {result['onnx']}"])
