"""An exported model under ONNX Runtime. It needs only its file, and does not import JAX."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from runkit.cli.console import progress_bar
from runkit.errors import UserError
from runkit.settings import parse
from skipnet.vision.card import Card
from skipnet.vision.data.images import Batch, batches
from skipnet.vision.data.pictures import Source
from skipnet.vision.inference.sessions import open_session

FORMAT_KEY, FORMAT = "skipnet_format", 1
ONNX_FILE = "model.onnx"
BATCH_SIZE = 8


class Guess(NamedTuple):
    label: str
    probability: float


@dataclass(frozen=True)
class Classifier:
    card: Card
    run: Callable[[Float[np.ndarray, "images 3 size size"]], Float[np.ndarray, "images classes"]]

    @classmethod
    def open(cls, path: str | Path) -> "Classifier":
        """A run directory, or its ONNX file."""
        path = Path(path).expanduser()
        if not (file := path / ONNX_FILE if path.is_dir() else path).is_file():
            raise UserError(f"{file}: missing; run its compress command again, or give another run")
        return cls.of_onnx(str(file))

    @classmethod
    def of_onnx(cls, file: str | bytes) -> "Classifier":
        origin = file if isinstance(file, str) else ONNX_FILE
        try:
            session = open_session(file)
            metadata = {
                k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()
            }
            version = metadata.pop(FORMAT_KEY)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise UserError(
                f"{origin}: not a file that compress wrote ({error!r}); run its compress again"
            ) from None
        if version != FORMAT:
            raise UserError(f"{origin}: has format {version}; this release reads {FORMAT}; upgrade")
        name = session.get_inputs()[0].name
        return cls(
            parse(Card, metadata, origin), lambda images: session.run(None, {name: images})[0]
        )

    def prepared(self, pixels: Batch) -> Float[np.ndarray, "images 3 size size"]:
        return np.ascontiguousarray(
            self.card.preprocessing.standardised(pixels).transpose(0, 3, 1, 2)
        )

    def logits(self, sources: Sequence[Source], batch_size: int = BATCH_SIZE) -> np.ndarray:
        found = [np.zeros((0, len(self.card.classes)), np.float32)]
        with progress_bar(desc="classifying", total=len(sources)) as bar:
            for pixels in batches(sources, self.card.preprocessing, batch_size):
                found.append(self.run(self.prepared(pixels)))
                bar.update(len(pixels))
        return np.concatenate(found)

    def predict(self, images: Sequence[Source | str], top: int = 5) -> list[list[Guess]]:
        """For each file, picture or array of bytes, the likeliest classes."""
        if isinstance(images, str | Path) or top < 1:
            raise UserError("give a list of images, and a top of 1 or more")
        logits = self.logits([Path(x) if isinstance(x, str) else x for x in images])
        return [
            [
                Guess(self.card.classes[i], float(row[i]))
                for i in np.argsort(-row, kind="stable")[:top]
            ]
            for row in probabilities(logits)
        ]


def probabilities(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)
