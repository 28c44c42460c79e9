"""An exported model under ONNX Runtime. It needs only its file, and does not import JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from runkit.cli.console import progress_bar
from runkit.errors import UserError
from runkit.storage.paths import local_path
from skipnet.vision.card import Card
from skipnet.vision.data.images import Batch, batches
from skipnet.vision.data.transforms import Source
from skipnet.vision.inference.sessions import open_session

ONNX_FILE = "model.onnx"
BATCH_SIZE = 8


class Guess(NamedTuple):
    """A class's name, and its probability from 0 to 1."""

    label: str
    probability: float


@dataclass(frozen=True)
class Classifier:
    """Names what images show. `run` takes standardised pixels to logits."""

    card: Card
    run: Callable[[Float[np.ndarray, "images 3 size size"]], Float[np.ndarray, "images classes"]]

    @classmethod
    def open(cls, path: str | Path) -> "Classifier":
        """Loads a run directory or its ONNX file. A missing or damaged one raises `UserError`."""
        path = local_path(path)
        if not (file := path / ONNX_FILE if path.is_dir() else path).is_file():
            raise UserError(f"{file}: missing; run its compress command again, or give another run")
        return cls.of_onnx(str(file))

    @classmethod
    def of_onnx(cls, file: str | bytes) -> "Classifier":
        """From the local path, or the contents, of a file that `to_onnx` made."""
        origin = file if isinstance(file, str) else ONNX_FILE
        try:
            session = open_session(file)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise UserError(f"{origin}: is damaged ({error!r}); run its compress again") from None
        if not (card := Card.in_metadata(session.get_modelmeta().custom_metadata_map, origin)):
            raise UserError(f"{origin}: not a file that compress wrote; give it to compress first")
        name = session.get_inputs()[0].name
        return cls(card, lambda images: session.run(None, {name: images})[0])

    def prepared(self, pixels: Batch) -> Float[np.ndarray, "images 3 size size"]:
        """What `run` takes, from cropped bytes."""
        return self.card.preprocessing.standardised(pixels).transpose(0, 3, 1, 2).copy()

    def logits(self, sources: Sequence[Source], batch_size: int = BATCH_SIZE) -> np.ndarray:
        """A row for each image, and a column for each class."""
        found = [np.zeros((0, len(self.card.classes)), np.float32)]
        with progress_bar(desc="classifying", total=len(sources)) as bar:
            for pixels in batches(sources, self.card.preprocessing, batch_size):
                found.append(self.run(self.prepared(pixels)))
                bar.update(len(pixels))
        return np.concatenate(found)

    def predict(self, images: Sequence[Source | str], top: int = 5) -> list[list[Guess]]:
        """Returns each image's likeliest classes, the likeliest first.

        Args:
            images: Files, Pillow images, or uint8 arrays of height by width by channels.
            top: How many classes to give for each.

        Raises:
            UserError: If an image cannot be read.
        """
        if isinstance(images, str | Path) or top < 1:
            raise UserError("give a list of images, and a top of 1 or more")
        logits = self.logits([local_path(x) if isinstance(x, str | Path) else x for x in images])
        return [
            [Guess(self.card.classes[i], float(p[i])) for i in np.argsort(-p, kind="stable")[:top]]
            for p in probabilities(logits)
        ]


def probabilities(logits: np.ndarray) -> np.ndarray:
    """The softmax. Importing SciPy's would slow the start of `predict`."""
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)
