"""From a model's folder to modules on the devices, one tensor at a time."""

import re
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from runkit.errors import UserError
from skipnet.hub import Tensors, model_folder, read_json
from skipnet.transformer.config_file import ConfigFile
from skipnet.transformer.layers.block import Block
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.layers.linear import Linear
from skipnet.transformer.loading.families import Family, Stored, read_family
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.sharding import module_shardings, weight_sharding

type MakeLinear = Callable[[str, Array, Array | None], Linear]
"""From a module's name, weight and bias to the form in which it is kept."""

_BODY_PREFIX = re.compile(r"^(distilbert\.)?((model|transformer)\.)?")


def family_of(folder: Path, causal: bool = True) -> Family:
    """The architecture and tensor names that the folder's config.json describes."""
    path = folder / "config.json"
    return read_family(ConfigFile(read_json(path), path), causal)


def checked_folder(name: str | Path, causal: bool = True) -> Path:
    """`model_folder`, which downloads no weights if the config or the tokenizer is unusable."""
    return model_folder(name, check=lambda folder: (family_of(folder, causal), Tokenizer(folder)))


def load(
    folder: Path, make_linear: MakeLinear, mesh: Mesh, causal: bool = True
) -> tuple[EmbeddingsAndHead, list[Block]]:
    """The folder's model on `mesh`. A missing or unmatched tensor is a `UserError`."""
    family = family_of(folder, causal)
    architecture = family.architecture
    weights = Checkpoint(folder, family, make_linear, mesh)
    embeddings = EmbeddingsAndHead(architecture, weights)
    blocks = [Block(architecture, weights, index) for index in range(architecture.layers)]
    weights.finish()
    return embeddings, blocks


class Checkpoint:
    """Converts each tensor as it is read, so the model is never held in two forms."""

    def __init__(self, folder: Path, family: Family, make_linear: MakeLinear, mesh: Mesh) -> None:
        self._folder, self._family = folder, family
        self._make_linear, self._mesh = make_linear, mesh
        self._tensors = Tensors(folder)
        self._names = {_BODY_PREFIX.sub("", name): name for name in self._tensors.files}
        self._unread = {name for name in self._names if not re.fullmatch(family.unused, name)}

    def array(self, name: str, *shape: int) -> Array:
        return self._placed(name, shape, np.float32)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        weight = self._placed(f"{name}.weight", (outputs, inputs))
        offsets = self.array(f"{name}.bias", outputs) if bias else None
        role = name.rpartition(".")[2]
        converted = {role: self._make_linear(name, weight, offsets)}
        # Converting can gather a weight. Without the wait, tensors would pile up ahead of it.
        placed = jax.device_put(converted, module_shardings(self._mesh, converted))
        return jax.block_until_ready(placed[role])

    def locate(self, name: str) -> tuple[Stored, int]:
        """Where our module `name` is stored, and the index of its block."""
        *block, role = name.split(".")
        return self._family.stored(role), int(block[-1]) if block else 0

    def prefix(self, name: str) -> str:
        """What the files put before a tensor's name, such as "model."."""
        return self._names[name].removesuffix(name)

    def finish(self) -> None:
        if self._family.architecture.tied_head and "lm_head.weight" in self._unread:
            embedding = self.read(f"{self._family.modules['embedding']}.weight")
            if not np.array_equal(self.read("lm_head.weight"), embedding):
                raise self._mismatch("lm_head.weight differs from the embedding that it is tied to")
        if self._unread:
            raise self._mismatch(f"{min(self._unread)} ({len(self._unread)} in all) is unmatched")

    def _placed(self, name: str, shape: tuple[int, ...], dtype: type | None = None) -> Array:
        module, _, part = name.rpartition(".")
        role, (stored, index) = module.rpartition(".")[2], self.locate(module)
        names = stored.tensor_names(index, part)
        try:
            tensor = stored.convert(index, *map(self.read, names))
        except ValueError:
            tensor = None
        if tensor is None or tensor.shape != shape:
            raise self._mismatch(f"{' with '.join(names)} has the wrong shape")
        return jax.device_put(np.asarray(tensor, dtype), weight_sharding(self._mesh, role, shape))

    def read(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise self._mismatch(f"{name} is missing")
        self._unread.discard(name)
        tensor = self._tensors.read(self._names[name])
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise self._mismatch(f"{name} is {tensor.dtype}, not a float")
        return tensor

    def _mismatch(self, cause: str) -> UserError:
        return UserError(f"{self._folder}: {cause}; the weights must be those of its config.json")
