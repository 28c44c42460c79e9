"""Checks, before any work, that writing a result will destroy nothing but an earlier result."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from runkit.errors import UserError
from runkit.storage.paths import local_path

RUN_FILES = {"run.json", "summary.json", "best.safetensors", "metrics.jsonl", "curves.png"}
RUN_FOLDERS = {"stages", "checkpoints", "tensorboard"}


def output_path(
    out: str | Path,
    kind: str,
    is_kind: Callable[[Path], bool],
    *,
    inputs: Iterable[str | Path | None] = (),
    run_files: Collection[str] = (),
) -> Path:
    """The path of a file that may be written.

    Args:
        out: What the user asked for.
        kind: What will be written, for messages: "a submission".
        is_kind: Whether an existing file is of that kind, judged by its contents.
        inputs: The files that the job reads.
        run_files: The names that this system's runs use, beyond those of every run.

    Raises:
        UserError: If `out` is a URL, an input, a run's own file, or holds anything else.
    """
    path = local_path(out)
    if _belongs_to_a_run(path.resolve(), {*RUN_FILES, *run_files}):
        raise UserError(f"{path}: is one of a run's own files; choose another --out")
    if not path.exists():
        return path
    if any(file and Path(file).exists() and path.samefile(file) for file in inputs):
        raise UserError(f"{path}: is an input; choose another --out")
    if not path.is_file() or (path.stat().st_size and not is_kind(path)):
        raise UserError(f"{path}: exists, and is not {kind}; choose another --out, or remove it")
    return path


def head_of(path: Path, size: int = 4096) -> bytes:
    """The first bytes of a file."""
    with path.open("rb") as file:
        return file.read(size)


def plot_path(out: str | Path, inputs: Iterable[str | Path | None] = ()) -> Path:
    """`output_path` for a PNG plot. Matplotlib names itself in the header, and a photo does not."""

    def is_plot(path: Path) -> bool:
        return (head := head_of(path, 256)).startswith(b"\x89PNG") and b"Matplotlib" in head

    return output_path(out, "a plot", is_plot, inputs=inputs)


def _belongs_to_a_run(path: Path, names: Collection[str]) -> bool:
    """Also where the file is still to come. Some file systems ignore letter case."""
    for folder in path.parents:
        first = path.relative_to(folder).parts[0].lower()
        if (first in names or first in RUN_FOLDERS) and (folder / "run.json").is_file():
            return True
    return False
