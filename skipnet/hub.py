"""A pretrained model's files, from a local folder or the Hugging Face hub."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from runkit.errors import UserError
from runkit.storage.rundir import RunDirectory

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = ["tokenizer*.json", "special_tokens_map.json", "chat_template.jinja"]
TOKENIZER_FILES += ["vocab.json", "merges.txt", "added_tokens.json"]
_SMALL_FILES = ["config.json", "generation_config.json", "preprocessor_config.json"]
_SMALL_FILES += TOKENIZER_FILES
_FILES = [*_SMALL_FILES, "model*.safetensors", WEIGHTS_INDEX]
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_FINGERPRINTED_TENSORS = 6
_CONVERT = (
    "a .bin file is a pickle, which can run code, so if you trust it, load the model and its "
    "tokenizer in transformers, write both with save_pretrained, and give that folder"
)


def model_folder(
    name: str | Path,
    needs: Sequence[str] = _TOKENIZER,
    check: Callable[[Path], object] | None = None,
) -> Path:
    """`name` if it is a folder; otherwise a hub model, which is downloaded once.

    Args:
        name: A folder, or a model's name on the hub.
        needs: The hub is not asked if the cache holds these files and the weights.
        check: Called during a download with a folder that holds all but the weights, to refuse
            a model before those are fetched.

    Raises:
        UserError: If the model cannot be found, or the hub has no safetensors weights for it.
    """
    if (folder := Path(name).expanduser()).is_dir():
        if not (folder / "config.json").is_file():
            raise UserError(f"{folder}: has no config.json; give a model's folder or hub name")
        return folder

    import huggingface_hub as hub  # It imports each function on first use, and some are slow.

    with _asking_the_hub(name):
        cached = hub.try_to_load_from_cache(str(name), "config.json")
    if isinstance(cached, str) and _is_whole(Path(cached).parent, needs):
        return Path(cached).parent
    with _asking_the_hub(name):
        folder = Path(hub.snapshot_download(str(name), allow_patterns=_SMALL_FILES))
    if not (folder / "config.json").is_file():
        raise UserError(f"{name}: has no config.json; give a model in transformers' format")
    if check:
        check(folder)
    with _asking_the_hub(name):
        folder = Path(hub.snapshot_download(str(name), allow_patterns=_FILES))
    if not _is_whole(folder, ()):
        raise UserError(f"{name}: has no {WEIGHTS}, so no weights were downloaded; {_CONVERT}")
    return folder


def has_only_gpt2_vocabulary(folder: Path) -> bool:
    """Whether vocab.json and merges.txt stand in for tokenizer.json, as they do in OPT's folders.

    Other families have these files too, but split a text by rules that only tokenizer.json holds.
    """
    kind = read_json(folder / "tokenizer_config.json").get("tokenizer_class")
    return (
        not (folder / "tokenizer.json").exists()
        and all((folder / name).is_file() for name in ("vocab.json", "merges.txt"))
        and read_json(folder / "config.json").get("model_type") in ("gpt2", "opt")
        and kind in (None, "GPT2Tokenizer", "GPT2TokenizerFast")
    )


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if the model has no such file."""
    try:
        value = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path}: not JSON ({error}); restore the model's own file") from None
    if not isinstance(value, dict):
        raise UserError(f"{path}: not a JSON object; restore the model's own file")
    return value


class Tensors:
    """A checkpoint, sharded or not, read one tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        for path in _weight_files(folder):
            if not path.is_file():
                raise UserError(f"{path}: missing; {_CONVERT}")
            with _opened(path) as file:
                self.files |= dict.fromkeys(file.keys(), path)

    def read(self, name: str) -> np.ndarray:
        # An open file would keep every page that was read in this process's memory.
        with _opened(self.files[name]) as file:
            return file.get_tensor(name)


def model_record(name: str) -> dict[str, Any]:
    """What a run's description says of the pretrained model, which the run does not hold."""
    folder = model_folder(name)
    return {
        "model": str(folder.resolve()) if Path(name).expanduser().is_dir() else name,
        "model_fingerprint": _fingerprint(folder),
    }


def same_model(name: str, run: RunDirectory) -> Path:
    """The folder of `name`, which must be the model that `run` started from."""
    if _fingerprint(folder := model_folder(name)) != run.description["model_fingerprint"]:
        raise UserError(
            f"{name}: is not the model that {run.path} was trained from; give that as --model"
        )
    return folder


def model_digest(folder: Path) -> str:
    """Of every byte that a model is loaded from, so any change to it shows."""
    digest = hashlib.sha256()
    for path in sorted({*_weight_files(folder), *(p for f in _FILES for p in folder.glob(f))}):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _fingerprint(folder: Path) -> str:
    """Of a few tensors: enough to tell one checkpoint from another."""
    tensors, digest = Tensors(folder), hashlib.sha256()
    names = sorted(tensors.files)
    for name in names[:: -max(1, len(names) // _FINGERPRINTED_TENSORS)]:
        digest.update(tensors.read(name).ravel()[:4096].tobytes())
    return digest.hexdigest()[:16]


def _weight_files(folder: Path) -> list[Path]:
    shards = read_json(index := folder / WEIGHTS_INDEX).get("weight_map", {})
    if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise UserError(f"{index}: its weight_map names no files; restore the model's own file")
    return [folder / name for name in sorted(set(shards.values())) or [WEIGHTS]]


def _is_whole(folder: Path, needs: Sequence[str]) -> bool:
    """Another program may have cached only some of a model's files."""
    if has_only_gpt2_vocabulary(folder):
        needs = [name for name in needs if name != "tokenizer.json"]
    return all(path.is_file() for path in [*_weight_files(folder), *map(folder.joinpath, needs)])


@contextmanager
def _asking_the_hub(name: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name}: not a folder, and not found on the Hugging Face hub ({cause}); check the "
            "name and the connection, and set HF_TOKEN for a gated model"
        ) from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path}: damaged ({error}); download it again") from None
