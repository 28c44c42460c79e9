"""Which of a model's outputs each class of a dataset is."""

import functools
import importlib.metadata
import re
import unicodedata
from collections.abc import Sequence

from skipnet.vision.card import Card

_IMAGENET_LABELS = "tensorflow_datasets/datasets/imagenet2012/labels.txt"


@functools.cache
def wordnet_ids() -> tuple[str, ...]:
    """ImageNet's classes in the order of a model's outputs."""
    # Importing the package would take seconds.
    file = importlib.metadata.distribution("tensorflow-datasets").locate_file(_IMAGENET_LABELS)
    return tuple(file.read_text().split())


def class_key(name: str) -> str:
    """Letter case, separators and a file system's way of storing accents make no difference."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def outputs_for(names: Sequence[str], card: Card) -> dict[str, int]:
    """For those of `names` that the model knows."""
    known = {class_key(name): index for index, name in enumerate(card.classes)}
    if card.imagenet:
        known = {wordnet_id: index for index, wordnet_id in enumerate(wordnet_ids())}
    return {name: known[class_key(name)] for name in names if class_key(name) in known}
