"""Whether a model keeps its head, and a new one, fitted in closed form to its features."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from runkit.errors import UserError
from skipnet.vision.card import Preprocessing
from skipnet.vision.data.images import Batch, Images
from skipnet.vision.inference.matching import is_sized_for, match_outputs, renamed, skill
from skipnet.vision.inference.results import Head
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import HEAD
from skipnet.vision.model.network import ConvNet

MOST_IMAGES, FEWEST_PER_CLASS = 4096, 16
PENALTIES = np.geomspace(1e-2, 1e3, 11)
"""Relative to the mean eigenvalue of the features' Gram matrix."""
SHARE_IF_SIZED, SHARE_OTHERWISE = 0.75, 0.95
"""Of a new head's skill: what the model's own must reach to be kept."""


class RidgeFit(NamedTuple):
    weight: Float[np.ndarray, "inputs outputs"]
    bias: Float[np.ndarray, " outputs"]
    left_out: Float[np.ndarray, "rows outputs"]
    """Each row's prediction by a fit to the others."""


@dataclass
class LinearProbe:
    """A model's features of the training images, which are computed at most once."""

    model: Model
    images: Images
    seed: int

    def choose_head(self, new_head: bool | None) -> Head:
        """Whether the model's own is `kept`, and its `outputs` by class if names do not give them.

        Raises:
            UserError: If `new_head` is False, and its own does not answer to these classes.
        """
        if self.images.known_to(self.model.card):
            return {"kept": not new_head, "outputs": None}
        weight, bias = map(np.asarray, self.model.network.arrays[HEAD])
        logits = self._features @ weight.reshape(-1, len(bias)) + bias
        match = match_outputs(logits, self._sample, self.model.card)
        if match is None:
            if new_head is False:
                raise UserError(
                    f"{self.images.origin}: the model's head does not answer to these classes; "
                    "drop --new-head False, and choose another --out"
                )
            return {"kept": False, "outputs": None}
        if new_head is None:
            sized = is_sized_for(self.model.card, self.images)
            rival = skill(self._fit.left_out.argmax(1), self._sample.labels)
            new_head = match.skill < (SHARE_IF_SIZED if sized else SHARE_OTHERWISE) * rival
        return {"kept": not new_head, "outputs": match.outputs}

    def with_new_head(self) -> Model:
        """The model with one output for each of these classes."""
        network, (weight, bias, _) = self.model.network, self._fit
        weight = weight.reshape(*network.arrays[HEAD][0].shape[:3], -1)
        head = {HEAD: (weight.astype(np.float32), bias.astype(np.float32))}
        card = replace(self.model.card, classes=self.images.classes, imagenet=False)
        return Model(ConvNet(network.graph, network.arrays | head), card)

    @cached_property
    def _sample(self) -> Images:
        count = max(MOST_IMAGES, FEWEST_PER_CLASS * len(self.images.classes))
        return self.images.sample(count, self.seed)

    @cached_property
    def _features(self) -> Float[np.ndarray, "images features"]:
        model, images = self.model, self._sample
        body = jax.device_put(model.network.rewired(model.network.graph[:-1]))
        found = [
            _flattened(model.card.preprocessing, body, x) for x in model.padded_batches(images)
        ]
        return np.concatenate(found)[: len(images)]

    @cached_property
    def _fit(self) -> RidgeFit:
        classes = len(self.images.classes)
        # At this height, a perfect fit gives the right class about 98%.
        height = np.log(50 * classes, dtype=np.float32)
        return ridge(self._features, height * (self._sample.labels[:, None] == np.arange(classes)))


@partial(jax.jit, static_argnums=0)
def _flattened(preprocessing: Preprocessing, network: ConvNet, pixels: Batch) -> jax.Array:
    return network.maps(preprocessing.standardised(pixels)).reshape(len(pixels), -1)


def with_class_names(model: Model, head: Head) -> Model:
    """The same network, with the names that `choose_head` found for its outputs."""
    return replace(model, card=renamed(model.card, head["outputs"])) if head["outputs"] else model


def ridge(x: Float[np.ndarray, "rows inputs"], y: Float[np.ndarray, "rows outputs"]) -> RidgeFit:
    """With the penalty whose leave-one-out error is least."""
    left, singular, right = np.linalg.svd(x - x.mean(0), full_matrices=False)
    projected, squares = left.T @ (y - y.mean(0)), singular**2

    def errors(penalty: float) -> np.ndarray:
        kept = squares / (squares + penalty)
        missed = y - y.mean(0) - left @ (kept[:, None] * projected)
        return missed / (1 - 1 / len(x) - left**2 @ kept)[:, None]

    penalty = min(PENALTIES * (squares.mean() + 1e-12), key=lambda p: np.square(errors(p)).sum())
    weight = right.T @ ((singular / (squares + penalty))[:, None] * projected)
    return RidgeFit(weight, y.mean(0) - x.mean(0) @ weight, y - errors(penalty))
