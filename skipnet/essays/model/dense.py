"""The dense head: what trains with the network, and the paper's whole scorer."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale
from skipnet.essays.model.reader import Reader
from skipnet.essays.model.ridge import Examples
from skipnet.transformer.tuning import Tuned, holding


class DenseHead(nnx.Module):
    """Starts at zero, which in the paper's method is the middle of every scale."""

    def __init__(self, width: int, hidden: Sequence[int], columns: int, seed: int) -> None:
        widths, rngs = [width, *hidden], nnx.Rngs(seed)
        self.hidden = nnx.List(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths))
        self.out = nnx.Linear(widths[-1], columns, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... columns"]:
        for layer in self.hidden:
            x = jax.nn.relu(layer(x))
        return self.out(x)

    def estimate(self, examples: Examples, index: int, scale: Scale) -> np.ndarray:
        return self.estimate_unseen(examples, scale)

    def estimate_unseen(self, examples: Examples, scale: Scale) -> np.ndarray:
        return scale.score_at(0.5 + np.asarray(self(examples.vectors))[:, scale.column])  # type: ignore[arg-type]


def fresh_head(reader: Reader, columns: int) -> DenseHead:
    settings = reader.settings
    return DenseHead(reader.architecture.width, settings.hidden_widths, columns, settings.seed)


def trained_head(head: DenseHead, tuned: Tuned) -> DenseHead:
    return holding({"head": head}, tuned)["head"]


def from_the_middle(essays: Essays, scales: Sequence[Scale]) -> Float[np.ndarray, "essays columns"]:
    """The paper's targets."""
    targets = np.full_like(essays.scores, np.nan)
    for scale in scales:
        rows = scale.scored(essays)
        targets[rows, scale.column] = scale.share(essays.scores[rows, scale.column]) - 0.5
    return targets
