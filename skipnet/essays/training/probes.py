"""Fits the padding detector, by linear discriminant analysis of altered copies' token states."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float

from skipnet.essays.data.scales import RARE_BELOW
from skipnet.essays.model.encoder import Encoder, Route, in_batches
from skipnet.essays.model.padding import (
    PADDING,
    STRAY,
    PaddingDetector,
    packed_pieces,
    probed_states,
)
from skipnet.essays.model.reader import Reader
from skipnet.essays.model.windows import Rows
from skipnet.essays.training.augmentation import altered_copies
from skipnet.transformer.flat import Flat

MOST_COPIES, FEWEST_COPIES, COPIES_IN_ALL = 96, 16, 800
"""For a prompt, and for a run."""
SHRINKAGE = 0.3
PRIOR_TOKENS = 100
"""The weight of the other prompts in one prompt's class means."""
UNFAMILIAR_MARGIN = 0.5
"""An essay on an unknown subject looks more like padding than the training essays do."""


def copies_for(prompts: int, share: float = 1) -> int:
    return max(FEWEST_COPIES, round(share * min(MOST_COPIES, COPIES_IN_ALL / prompts)))


def fit_detector(
    reader: Reader, encoder: Encoder, texts: np.ndarray, members: Sequence[np.ndarray], share: float
) -> PaddingDetector:
    """`members` holds each prompt's rows. Rare prompts share one probe with unseen ones."""
    rng, vocabulary = np.random.default_rng(reader.settings.seed), reader.tokenizer.vocabulary
    own = {prompt: rows for prompt, rows in enumerate(members) if len(rows) >= RARE_BELOW}
    rare = [rows for rows in members if 0 < len(rows) < RARE_BELOW]
    groups = own | ({len(members): np.concatenate(rare)} if rare else {})
    count = copies_for(len(groups), share)
    copies = [
        (prompt, copy)
        for prompt, rows in groups.items()
        for copy in altered_copies(texts[rows], min(count, 4 * len(rows)), vocabulary, rng)
    ]
    is_mark = np.array([not any(map(str.isalnum, token)) for token in vocabulary])
    packed, pieces = packed_pieces(reader, [[text for text, _ in copy] for _, copy in copies])
    # Piece 0 belongs to no copy.
    prompts, labels = np.array([(0, 0), *((p, kind) for p, c in copies for _, kind in c)]).T
    judged = {PADDING: (pieces > 0) & (labels[pieces] != STRAY)}
    judged[STRAY] = (pieces > 0) & is_mark[packed.rows.tokens]

    shape = len(reader.routes), 2, reader.architecture.width
    classes = {probe: _Classes(len(members) + 1, shape) for probe in judged}
    run = partial(_states, Flat.of(encoder), tuple(reader.routes))
    for rows, states in in_batches(run, (packed.rows,), reader.mesh):
        for probe, tokens in judged.items():
            piece = pieces[rows][tokens[rows]]
            classes[probe].add(states[tokens[rows]], prompts[piece], labels[piece] == probe)
    familiar = np.isin(np.arange(len(members) + 1), list(own))
    weights, biases = (
        np.stack(x, axis=2).astype(np.float32)
        for x in zip(*(found.discriminants(familiar) for found in classes.values()), strict=True)
    )
    if own and not rare:
        biases[:, ~familiar, PADDING] -= UNFAMILIAR_MARGIN
    return PaddingDetector(weights, biases, is_mark)


@partial(jax.jit, static_argnums=1)
def _states(flat: Flat[Encoder], routes: tuple[Route, ...], rows: Rows) -> Array:
    return probed_states(flat.tree, rows, routes)


class _Classes:
    """Running moments of the writers' own tokens and of the added ones, in each prompt."""

    def __init__(self, prompts: int, shape: tuple[int, ...]) -> None:
        self.counts = np.zeros((prompts, 2))
        self.sums = np.zeros((prompts, 2, *shape))
        self.products = np.zeros((*shape, shape[-1]))

    def add(
        self,
        states: Float[np.ndarray, "tokens routes 2 width"],
        prompts: np.ndarray,
        added: np.ndarray,
    ) -> None:
        for prompt, label in np.unique(np.stack([prompts, added], axis=1), axis=0):
            chosen = (prompts == prompt) & (added == label)
            self.counts[prompt, label] += chosen.sum()
            self.sums[prompt, label] += states[chosen].sum(0, dtype=float)
        for place in np.ndindex(states.shape[1:3]):
            x = np.ascontiguousarray(states[:, *place])
            self.products[place] += x.T @ x

    def discriminants(
        self, familiar: np.ndarray
    ) -> tuple[Float[np.ndarray, "routes prompts features"], Float[np.ndarray, "routes prompts"]]:
        """The mean of one discriminant for each layer, scaled to put the classes at -1 and 1."""
        prompts, _, routes, layers, width = self.sums.shape
        if not self.counts.sum(0).all():
            return np.zeros((routes, prompts, layers * width)), -np.ones((routes, prompts))
        counts = self.counts[..., None, None, None]
        overall = self.sums.sum(0) / counts.sum(0)
        means = (self.sums + PRIOR_TOKENS * overall) / (counts + PRIOR_TOKENS)
        means[~familiar] = overall
        scaled = np.moveaxis(
            (self.sums / np.sqrt(counts.clip(1))).reshape(-1, *means.shape[2:]), 0, -1
        )
        within = (self.products - scaled @ scaled.swapaxes(-1, -2)) / counts.sum()
        within += np.eye(width) * (SHRINKAGE * within + 1e-6)
        gaps, middles = means[:, 1] - means[:, 0], means.mean(1)
        weights = np.moveaxis(np.linalg.solve(within, np.moveaxis(gaps, 0, -1)), -1, 0)
        weights *= 2 / layers / ((weights * gaps).sum(-1, keepdims=True) + 1e-9)
        biases = -(weights * middles).sum((-2, -1))
        return weights.reshape(prompts, routes, -1).swapaxes(0, 1), biases.T
