"""The dense head: what trains with the network, and the paper's whole scorer."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.model.examples import Examples
from skipnet.transformer.tuning import Tuned, holding


class DenseHead(nnx.Module):
    """Starts at zero, which in the paper's method is the middle of every scale."""

    def __init__(self, width: int, hidden: Sequence[int], columns: int, seed: int) -> None:
        widths, rngs = [width, *hidden], nnx.Rngs(seed)
        self.hidden = nnx.List(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths))
        self.out = nnx.Linear(widths[-1], columns, kernel_init=nnx.initializers.zeros, rngs=rngs)

    @classmethod
    def of(cls, backbone: Backbone, columns: int, tuned: Tuned) -> "DenseHead":
        """A run's head, holding whichever of its weights are in `tuned`."""
        hidden, seed = backbone.settings.hidden_widths, backbone.settings.seed
        head = cls(backbone.architecture.width, hidden, columns, seed)
        return holding({"head": head}, tuned)["head"]

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... columns"]:
        for layer in self.hidden:
            x = jax.nn.relu(layer(x))
        return self.out(x)

    def estimate(self, examples: Examples, index: int | None, scale: Scale) -> np.ndarray:
        """Unrounded scores. One head serves every prompt, so `index` is not used."""
        return scale.score_at(0.5 + np.asarray(self(examples.vectors))[:, scale.column])  # type: ignore[arg-type]


def centred_targets(essays: Essays, scales: Sequence[Scale]) -> Float[np.ndarray, "essays columns"]:
    """The paper's targets: each score as a share of its range, from -0.5 to 0.5."""
    targets = np.full_like(essays.scores, np.nan)
    for scale in scales:
        rows = scale.scored(essays)
        targets[rows, scale.column] = scale.share(essays.scores[rows, scale.column]) - 0.5
    return targets
