"""Labelled images, which are decoded when they are asked for."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int, UInt8

from runkit.errors import UserError
from runkit.prefetch import prefetch
from skipnet.vision.card import Card, Preprocessing
from skipnet.vision.data.transforms import Source, centre_crop

type Batch = UInt8[np.ndarray, "images size size 3"]
THREADS = min(32, os.cpu_count() or 1)


@dataclass(frozen=True)
class Images:
    """`labels` index `classes`, and are 0 if there are none. `origin` names them in messages."""

    origin: str
    sources: Sequence[Source]
    labels: Int[np.ndarray, " images"]
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Images":
        sources = [self.sources[i] for i in indices]
        return replace(self, sources=sources, labels=self.labels[indices])

    def sample(self, count: int, seed: int) -> "Images":
        return self.take(np.random.default_rng(seed).permutation(len(self))[:count])

    def known_to(self, card: Card) -> bool:
        """Whether its model has all these classes, by name."""
        return len(card.outputs_for(self.classes)) == len(self.classes)

    def card_from(self, card: Card) -> Card:
        """The same card if its model knows all these classes; otherwise one for just these."""
        if self.known_to(card):
            return card
        if len(self.classes) < 2:
            raise UserError(
                f"{self.origin}: has one class, which the model does not know; give two or more"
            )
        return replace(card, classes=self.classes, imagenet=False)

    def labelled_for(self, card: Card) -> "Images":
        """With labels that index the model's outputs."""
        if self.classes in ((), card.classes):
            return self
        outputs = card.outputs_for(self.classes)
        if unknown := [name for name in self.classes if name not in outputs]:
            known = "WordNet ids like n01440764" if card.imagenet else ", ".join(card.classes[:20])
            raise UserError(
                f"{self.origin}: the model has no class {unknown[0]!r}; its classes are {known}"
            )
        labels = np.array([outputs[name] for name in self.classes])[self.labels]
        return replace(self, labels=labels, classes=card.classes)


def batches(sources: Sequence[Source], preprocessing: Preprocessing, size: int) -> Iterator[Batch]:
    """Centre crops. The last batch may be short."""

    def load(start: int) -> Batch:
        return np.stack([centre_crop(x, preprocessing) for x in sources[start : start + size]])

    return prefetch(load, range(0, len(sources), size), ahead=THREADS, threads=THREADS)
