"""The five collections, and where their files lie."""

from pathlib import Path
from typing import Literal, get_args

from runkit.errors import UserError
from tpu_perf.data.graph import Kind

Collection = Literal[
    "tile:xla", "layout:xla:default", "layout:xla:random", "layout:nlp:default", "layout:nlp:random"
]
Split = Literal["train", "valid", "test"]

COLLECTIONS: tuple[Collection, ...] = get_args(Collection)
SPLITS: tuple[Split, ...] = get_args(Split)


def kind_of(collection: str) -> Kind:
    return "tile" if collection.startswith("tile") else "layout"


def is_searched(collection: str) -> bool:
    """The configs of the `default` collections come from a genetic search."""
    return collection.endswith(":default")


def has_damaged_labels(collection: str, name: str) -> bool:
    """As the second-placed team of the Kaggle competition reported of these validation graphs."""
    if name == "mlperf_bert_batch_24_2x2":
        return collection == "layout:xla:default"
    return collection.startswith("layout:xla") and name in ("unet_3d.4x4.bf16", "magenta_dynamic")


def slug(collection: str) -> str:
    """The collection's name in file names: `layout_nlp_random`."""
    return collection.replace(":", "_")


def split_folder(npz_root: Path, collection: str, split: str) -> Path:
    return npz_root.joinpath(*collection.split(":"), split)


def find_npz_root(data: Path) -> Path:
    """`data` holds `npz/` (upstream) or `npz_all/npz/` (Kaggle), or is `npz` itself."""
    for root in (data / "npz", data / "npz_all" / "npz", data):
        if (root / "layout").is_dir() or (root / "tile").is_dir():
            return root
    cause = "no TPUGraphs files here" if data.is_dir() else "no such folder"
    raise UserError(f"{data}: {cause}; --data should hold npz/ or npz_all/npz/")


def npz_files(folder: Path) -> list[Path]:
    """Leaves out hidden files, such as the `._` twins that macOS puts in archives."""
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".npz")
