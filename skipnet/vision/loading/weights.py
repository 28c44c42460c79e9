"""A checkpoint's convolutions, each with its batch norm folded in."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from runkit.errors import UserError
from skipnet.hub import Tensors

type Arrays = tuple[np.ndarray, np.ndarray]
"""A weight of side by side by inputs by outputs, and a bias."""
NORM_EPSILON = 1e-5
_NORM = ("weight", "bias", "running_mean", "running_var")


class Weights:
    """Each tensor is read once, by the name that `rename` gives it."""

    def __init__(self, folder: Path, rename: Callable[[str], str] = str) -> None:
        self._folder, self._tensors = folder, Tensors(folder)
        self.unread = {rename(n): n for n in self._tensors.files if "num_batches" not in n}

    def conv(self, name: str, norm: str | None = None) -> Arrays:
        """A linear layer becomes a convolution of one position."""
        weight = self._take(f"{name}.weight")
        weight = weight.reshape(*weight.shape, *[1] * (4 - weight.ndim)).transpose(2, 3, 1, 0)
        if norm is None:
            return np.ascontiguousarray(weight), self._take(f"{name}.bias")
        gain, shift, mean, variance = (self._take(f"{norm}.{part}") for part in _NORM)
        gain, shift = folded_norm(gain, shift, mean, variance, NORM_EPSILON)
        return np.ascontiguousarray(weight) * gain, shift

    def numbers(self, pattern: str, first: int = 0) -> range:
        """Those that fill `pattern` to the name of a tensor, from `first` on."""
        end = first
        while any(name.startswith(pattern.format(end)) for name in self.unread):
            end += 1
        return range(first, end)

    def finish(self) -> None:
        if self.unread:
            raise UserError(
                f"{self._folder}: has weights that its architecture lacks, such as "
                f"{min(self.unread.values())}; export the model to ONNX, and give that file"
            )

    def _take(self, name: str) -> np.ndarray:
        if name not in self.unread:
            raise UserError(f"{self._folder}: its weights lack {name}; give a whole classifier")
        return self._tensors.read(self.unread.pop(name)).astype(np.float32)


def folded_norm(
    gain: np.ndarray, shift: np.ndarray, mean: np.ndarray, variance: np.ndarray, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Batch norm as a gain and a shift."""
    gain = gain / np.sqrt(variance + epsilon)
    return gain, shift - mean * gain
