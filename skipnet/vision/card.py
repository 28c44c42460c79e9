"""What a model needs beside its weights: how to prepare an image, and what its outputs mean."""

import functools
import importlib.metadata
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from runkit.errors import UserError
from runkit.settings import Positive, as_plain, parse

FORMAT_KEY, FORMAT = "skipnet_format", 1
"""Of the card in an ONNX file's metadata."""
MAX_SIZE = 1024
Side = Annotated[int, Field(ge=16, le=MAX_SIZE)]
Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
"""In the order of Pillow's codes."""
_IMAGENET_LABELS = "tensorflow_datasets/datasets/imagenet2012/labels.txt"


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Resize the shorter side, crop the centre, scale RGB to 0..1, and standardise."""

    resize: Annotated[int, Field(ge=16, le=2 * MAX_SIZE)] = 256
    size: Side = 224
    stretch: bool = False
    """Resize both sides, whatever the image's shape."""
    interpolation: Interpolation = "bicubic"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)

    def at(self, size: int, crop: float | None = None) -> "Preprocessing":
        """For another size. It keeps `crop` of the shorter side, or else the same share."""
        resize = round(size / crop) if crop else self.resize * size // self.size
        return replace(self, size=size, resize=resize)

    def standardised(self, pixels: Any) -> Any:
        """From bytes with channels last, in NumPy or in JAX."""
        scale = 1 / (255 * np.array(self.std, np.float32))
        return (pixels.astype(np.float32) - 255 * np.array(self.mean, np.float32)) * scale


@dataclass(frozen=True, kw_only=True)
class Card:
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    imagenet: bool = False
    """The classes are ImageNet's thousand in their usual order, so WordNet ids name them too."""

    @classmethod
    def in_metadata(cls, stored: Mapping[str, str], origin: object) -> "Card | None":
        """The card of an ONNX file, if `compress` wrote it."""
        if FORMAT_KEY not in stored:
            return None
        if (version := stored[FORMAT_KEY]) != str(FORMAT):
            raise UserError(f"{origin}: has format {version}; this release reads {FORMAT}; upgrade")
        try:
            values = {f.name: json.loads(stored[f.name]) for f in fields(cls) if f.name in stored}
        except ValueError as error:
            raise UserError(f"{origin}: has damaged metadata ({error}); compress again") from None
        return parse(cls, values, str(origin))

    @property
    def metadata(self) -> dict[str, str]:
        return {key: json.dumps(x) for key, x in (as_plain(self) | {FORMAT_KEY: FORMAT}).items()}

    @property
    def unnamed(self) -> bool:
        return all(name == placeholder(index) for index, name in enumerate(self.classes))

    def outputs_for(self, names: Sequence[str]) -> dict[str, int]:
        """Which output each name is, for those that the model knows."""
        own = wordnet_ids() if self.imagenet else map(class_key, self.classes)
        known = {key: index for index, key in enumerate(own)}
        return {name: known[class_key(name)] for name in names if class_key(name) in known}


def placeholder(index: int) -> str:
    """What transformers calls an output that was given no name."""
    return f"LABEL_{index}"


@functools.cache
def wordnet_ids() -> tuple[str, ...]:
    """ImageNet's classes in the order of a model's outputs."""
    # Importing the package would take seconds.
    file = importlib.metadata.distribution("tensorflow-datasets").locate_file(_IMAGENET_LABELS)
    return tuple(file.read_text().split())


def class_key(name: str) -> str:
    """Letter case, separators and a file system's way of storing accents make no difference."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
