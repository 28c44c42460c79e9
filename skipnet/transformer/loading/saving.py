"""From a pretrained folder to one that transformers loads, with other weights and fewer layers."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from safetensors import SafetensorError
from safetensors.numpy import save_file

from skipnet.hub import TOKENIZER_FILES, WEIGHTS, WEIGHTS_INDEX, read_json
from skipnet.transformer.layers.block import Block
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.layers.linear import Linear
from skipnet.transformer.loading.checkpoint import Checkpoint, MakeLinear, family_of
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.sharding import model_mesh

SHARD_BYTES = 10**9
_LEFT_BEHIND = {"_name_or_path", "auto_map", "task_specific_params"}
"""They name another folder, code that is not copied, and sampling defaults."""


def save_pretrained(
    source: Path,
    out: Path,
    make_linear: MakeLinear,
    kept: Sequence[int],
    generation_config: dict[str, Any],
) -> None:
    """Write the model that `checkpoint.load` would build, in float32, one shard at a time.

    Args:
        source: The pretrained model's folder.
        out: An empty folder.
        make_linear: Gives each linear layer its weight and bias.
        kept: The layers to write, in order. They are numbered again from 0.
        generation_config: Replaces the source's own.

    Raises:
        UserError: If the source is damaged or not supported.
        OSError: If a file cannot be written.
    """
    family = family_of(source)
    Tokenizer(source)  # A damaged one is refused, not copied.
    for path in (path for pattern in TOKENIZER_FILES for path in source.glob(pattern)):
        shutil.copyfile(path, out / path.name)
    config = {k: v for k, v in read_json(source / "config.json").items() if k not in _LEFT_BEHIND}
    # transformers 4 reads the second name.
    config |= family.pruned_config(kept) | dict.fromkeys(["dtype", "torch_dtype"], "float32")
    _write_json(out / "config.json", config)
    _write_json(out / "generation_config.json", generation_config)

    weights = Checkpoint(source, family, make_linear, model_mesh(0, jax.local_devices()[:1]))
    shards = _Shards(out)
    EmbeddingsAndHead(family.architecture, _Recorder(weights, shards, 0))
    for index in range(family.architecture.layers):
        # The other layers are read too, so that `finish` knows which tensors are unmatched.
        reader = _Recorder(weights, shards, kept.index(index)) if index in kept else weights
        Block(family.architecture, reader, index)
    weights.finish()
    shards.finish()


class _Shards:
    """Writes a safetensors file whenever it holds `SHARD_BYTES`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._total_bytes = folder, 0
        self._pending: dict[str, np.ndarray] = {}
        self._written: dict[Path, list[str]] = {}

    def add(self, name: str, tensor: np.ndarray) -> None:
        if sum(held.nbytes for held in self._pending.values()) >= SHARD_BYTES:
            self._flush()
        # safetensors writes an array's memory as it lies.
        self._pending[name] = np.ascontiguousarray(tensor, np.float32)
        self._total_bytes += self._pending[name].nbytes

    def finish(self) -> None:
        """A shard's name says how many there are, so it is given last."""
        self._flush()
        count = len(self._written)
        files: dict[str, str] = {}
        for number, (path, names) in enumerate(self._written.items(), 1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else WEIGHTS
            path.rename(self._folder / name)
            files |= dict.fromkeys(names, name)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": files}
            _write_json(self._folder / WEIGHTS_INDEX, index)

    def _flush(self) -> None:
        path = self._folder / f"shard-{len(self._written)}"
        try:
            save_file(self._pending, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        # The library lets only the owner read its file, and a server may run as another user.
        shutil.copymode(self._folder / "config.json", path)
        self._written[path], self._pending = list(self._pending), {}


class _Recorder:
    """Saves each parameter that a module asks for, in the family's layout, as block `number`."""

    def __init__(self, weights: Checkpoint, shards: _Shards, number: int) -> None:
        self._weights, self._shards, self._number = weights, shards, number

    def array(self, name: str, *shape: int) -> Array:
        array, (module, _, part) = self._weights.array(name, *shape), name.rpartition(".")
        stored, index = self._weights.locate(module)
        self._save(module, part, [*map(self._weights.read, stored.tensor_names(index, part))])
        return array

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        linear = self._weights.linear(name, outputs, inputs, bias)
        # By the new number, since GPT-2 can scale its attention by a block's index.
        restore = self._weights.locate(name)[0].restore
        self._save(name, "weight", restore(self._number, np.asarray(linear.rows(slice(None)))))
        if linear.bias is not None:
            self._save(name, "bias", restore(self._number, np.asarray(linear.bias[...])))
        return linear

    def _save(self, module: str, part: str, tensors: Sequence[np.ndarray]) -> None:
        stored, index = self._weights.locate(module)
        names = stored.tensor_names(index, part), stored.tensor_names(self._number, part)
        for old, new, tensor in zip(*names, tensors, strict=True):
            self._shards.add(self._weights.prefix(old) + new, tensor)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    """Unlike runkit's, this uploads nothing, since the folder may yet be abandoned."""
    path.write_text(json.dumps(value, indent=2) + "\n")
