"""Whether a compressed model is within the user's tolerance, on images that it did not train on."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from runkit.errors import UserError
from skipnet.vision.data.images import Images
from skipnet.vision.inference.classifier import probabilities
from skipnet.vision.inference.results import Verdict

CONFIDENCE = 0.9
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 5000
FEWEST_LABELS = 1000
"""With fewer, a handful of chance disagreements would use up a tolerance of one point."""
PRIOR_LOSS = 0.5
"""The loss on one imagined extra image, so that a few perfect answers do not prove a bound of 0."""


def hold_out(images: Images, digests: list[bytes], seed: int) -> tuple[Images, Images]:
    """The rest, and a share of each class. Copies of an image stay together."""
    _, firsts, copies = np.unique(digests, return_index=True, return_inverse=True)
    share, held = min(HELD_OUT_SHARE, MOST_HELD_OUT / len(firsts)), np.zeros(len(firsts), bool)
    order = np.random.default_rng(seed).permutation(len(firsts))
    order = order[np.argsort(images.labels[firsts[order]], kind="stable")]
    # Even steps through the classes, which never take a class's only image.
    shared = np.bincount(images.labels[firsts])[images.labels[firsts[order]]] > 1
    held[order[shared][round(1 / share) - 1 :: round(1 / share)]] = True
    if not held.any():
        raise UserError(f"{images.origin}: too few images to hold any out; give --prune or --judge")
    return images.take(np.flatnonzero(~held[copies])), images.take(np.flatnonzero(held[copies]))


@dataclass(frozen=True)
class Judge:
    dense_logits: np.ndarray
    labels: np.ndarray | None
    """With none, the dense model's probabilities stand for the truth."""

    def losses(self, logits: np.ndarray) -> np.ndarray:
        """For each image, how much less likely the answer is to be right than the dense model's."""
        dense, answers = self.dense_logits.argmax(1), logits.argmax(1)
        if self.labels is not None:
            return (dense == self.labels).astype(float) - (answers == self.labels)
        probs, rows = probabilities(self.dense_logits), np.arange(len(dense))
        return probs[rows, dense] - probs[rows, answers]

    def verdict(self, logits: np.ndarray) -> Verdict:
        """Points of top-1 accuracy lost, and a one-sided upper bound on them."""
        losses = self.losses(logits)
        padded = np.concatenate([losses, [PRIOR_LOSS]])
        margin = NormalDist().inv_cdf(CONFIDENCE) * padded.std(ddof=1) / math.sqrt(len(padded))
        return {
            "judged_by": "agreement" if self.labels is None else "labels",
            "judged_images": len(losses),
            "loss": float(100 * losses.mean()),
            "loss_bound": float(100 * (padded.mean() + margin)),
        }
