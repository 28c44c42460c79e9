"""A head for new classes, fitted in closed form to the pretrained features."""

import numpy as np
from jaxtyping import Float

from skipnet.vision.data.images import Images
from skipnet.vision.graph import HEAD
from skipnet.vision.model import Model
from skipnet.vision.resnet import ResNet

MOST_IMAGES, FEWEST_PER_CLASS = 4096, 16
PENALTIES = np.geomspace(1e-2, 1e3, 11)
"""Relative to the mean eigenvalue of the features' Gram matrix."""


def with_new_head(model: Model, images: Images, seed: int) -> Model:
    classes = len(images.classes)
    images = images.sample(max(MOST_IMAGES, FEWEST_PER_CLASS * classes), seed)
    features = Model(model.network.rewired(model.network.graph[:-1]), model.card).logits(images)
    # At this height, a perfect fit gives the right class about 98%.
    weight, bias = ridge(
        features,
        np.log(50 * classes, dtype=np.float32) * (images.labels[:, None] == np.arange(classes)),
    )
    head = {HEAD: (weight[None, None].astype(np.float32), bias.astype(np.float32))}
    return Model(
        ResNet(model.network.graph, model.network.arrays | head), images.card_from(model.card)
    )


def ridge(
    x: Float[np.ndarray, "rows inputs"], y: Float[np.ndarray, "rows outputs"]
) -> tuple[np.ndarray, np.ndarray]:
    """With the penalty whose leave-one-out error is least."""
    left, singular, right = np.linalg.svd(x - x.mean(0), full_matrices=False)
    projected, squares = left.T @ (y - y.mean(0)), singular**2

    def error(penalty: float) -> float:
        kept = squares / (squares + penalty)
        missed = y - y.mean(0) - left @ (kept[:, None] * projected)
        return np.square(missed / (1 - 1 / len(x) - left**2 @ kept)[:, None]).sum()

    penalty = min(PENALTIES * (squares.mean() + 1e-12), key=error)
    weight = right.T @ ((singular / (squares + penalty))[:, None] * projected)
    return weight, y.mean(0) - x.mean(0) @ weight
