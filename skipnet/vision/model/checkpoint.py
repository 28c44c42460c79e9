"""A network with its card and, once it is quantised, its scales; and the file that holds them."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from runkit import backend
from runkit.errors import UserError
from runkit.settings import as_plain, parse
from runkit.storage.tensor_file import load_tensors, save_tensors
from skipnet.vision.card import Card, Preprocessing
from skipnet.vision.data.images import Batch, Images, batches
from skipnet.vision.model.graph import HEAD, Node
from skipnet.vision.model.network import ConvNet
from skipnet.vision.model.quantiser import (
    Quantisation,
    QuantParams,
    fake_quantised,
    rounded_network,
)
from skipnet.vision.settings import Budget

BATCH_STEP = 8
"""A batch that measures the network has a multiple of this many images."""


@dataclass(frozen=True)
class Model:
    """A network, its preprocessing and classes, and its scales and zero points if quantised."""

    network: ConvNet
    card: Card
    quantisation: Quantisation | None = None

    @property
    def macs(self) -> int:
        """Multiply-accumulates for one image."""
        return sum(self.layer_macs.values())

    @property
    def layer_macs(self) -> dict[str, int]:
        sides, arrays = self.network.graph.sides(self.card.preprocessing.size), self.network.arrays
        return {name: sides[name] ** 2 * weight.size for name, (weight, _) in arrays.items()}

    def cost(self, budget: Budget) -> int:
        return self.macs if budget == "macs" else self.network.parameters()

    def takes(self, size: int) -> bool:
        """Whether the weights can read images of that side."""
        sides = self.network.graph.sides(size)
        return sides[HEAD] == 1 and min(sides.values()) > 0

    def at(self, size: int, crop: float | None = None) -> "Model":
        """The same weights, for images of another size."""
        preprocessing = self.card.preprocessing.at(size, crop)
        return replace(self, card=replace(self.card, preprocessing=preprocessing))

    def dequantised(self) -> "Model":
        """In float32, with the weights as they were rounded."""
        if self.quantisation is None:
            return self
        return Model(jax.device_get(rounded_network(self.network, self.quantisation)), self.card)

    def fingerprint(self) -> str:
        """Of everything that decides its answers."""
        # Without the defaults, so that a field that is added later changes no fingerprint.
        defaults = Node._field_defaults.items()
        wiring = [
            [field for field in node._asdict().items() if field not in defaults]
            for node in self.network.graph
        ]
        digest = hashlib.sha256(repr((wiring, as_plain(self.card))).encode())
        for array in jax.tree.leaves(self._tree):
            digest.update(np.asarray(array).tobytes())
        return digest.hexdigest()[:16]

    def padded_batches(self, images: Images) -> Iterator[Batch]:
        """Of one shape, so that one program serves: the last is filled with the first images."""
        count = math.ceil(len(images) / backend.current().microbatch_images)
        size = math.ceil(len(images) / count / BATCH_STEP) * BATCH_STEP
        filled = images.take(np.resize(np.arange(len(images)), count * size))
        return batches(filled.sources, self.card.preprocessing, size)

    def logits(self, images: Images) -> Float[np.ndarray, "images classes"]:
        """In float32, with any quantisation simulated."""
        arrays = jax.device_put((self.network, self.quantisation))
        run = partial(logits_of, self.card.preprocessing, *arrays)
        return np.concatenate([run(batch) for batch in self.padded_batches(images)])[: len(images)]

    def save(self, path: Path) -> None:
        """Writes one safetensors file, which `load_model` reads."""
        description = {"graph": self.network.graph, "card": as_plain(self.card)}
        save_tensors(path, self._tree, "model", description)

    @classmethod
    def load(cls, path: Path) -> "Model":
        try:
            arrays, description = load_tensors(path, "model")
        except FileNotFoundError:
            raise UserError(f"{path}: missing; restore it, or compress into a new --out") from None
        parts: dict[str, Any] = {}
        try:
            for key, array in arrays.items():
                part, name, field = key.split("/")
                parts.setdefault(part, {}).setdefault(name, {})[field] = array
            convs = {name: (x["weight"], x["bias"]) for name, x in parts["convs"].items()}
            network = ConvNet(map(_node_of, description["graph"]), convs)
            quantisation = _quantisation_of(parts) if "weights" in parts else None
            return cls(network, parse(Card, description["card"], path), quantisation)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path}: not a model that compress wrote ({error!r})") from None

    @property
    def _tree(self) -> dict[str, Any]:
        convs = {name: {"weight": w, "bias": b} for name, (w, b) in self.network.arrays.items()}
        if self.quantisation is None:
            return {"convs": convs}
        means = {name: {"mean": mean} for name, mean in self.quantisation.means.items()}
        return self.quantisation._asdict() | {"convs": convs, "means": means}


@partial(jax.jit, static_argnums=0)
def logits_of(
    preprocessing: Preprocessing, network: ConvNet, quantisation: Quantisation | None, pixels: Batch
) -> Float[Array, "images classes"]:
    """From bytes, in float32, with any quantisation simulated."""
    network, hook = fake_quantised(network, quantisation)
    return network(preprocessing.standardised(jnp.asarray(pixels)), hook)


def _node_of(fields: list) -> Node:
    """Files from before there were other activations hold whether there is a ReLU."""
    node = Node(*(tuple(x) if isinstance(x, list) else x for x in fields))  # type: ignore[arg-type]
    was_flag = isinstance(node.activation, bool)
    return node._replace(activation="relu" if node.activation else None) if was_flag else node


def _quantisation_of(parts: dict[str, Any]) -> Quantisation:
    weights, activations = (
        {name: QuantParams(**fields) for name, fields in parts[part].items()}
        for part in ("weights", "activations")
    )
    means = {name: x["mean"] for name, x in parts["means"].items()}
    return Quantisation(weights, activations, means)
