"""Fits the padding detector, by linear discriminant analysis of altered copies' token states."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from jaxtyping import Float

from skipnet.essays.data.scales import GENERAL_FROM, RARE_BELOW
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.model.copying import CopiedText
from skipnet.essays.model.encoder import Encoder, in_batches
from skipnet.essays.model.padding import (
    OFF_TOPIC,
    PADDED_SENTENCE,
    SOURCE,
    STRAY,
    PaddingDetector,
    packed_pieces,
    probed_states,
)
from skipnet.essays.training.augmentation import OWN, altered_copies
from skipnet.transformer.flat import Flat

MOST_COPIES, FEWEST_COPIES, COPIES_IN_ALL = 96, 16, 800
"""For a prompt, and for a run."""
SHRINKAGE = 0.3
LEAST_SEPARATION = 2
"""A squared Mahalanobis distance. A weaker probe would take much honest text for padding."""
PRIOR_TOKENS = 100
"""The weight of the other prompts in one prompt's class means."""
UNFAMILIAR_MARGIN = 0.5
"""An essay on an unknown subject looks more like padding than the training essays do."""
MOST_MISTAKEN, MOST_MISTAKEN_IN_A_PROMPT = 0.02, 0.04
"""The share of writers' own words that one probe may take for padding."""
CHECKED_SENTENCES = 8000


def copies_for(prompts: int, share: float = 1) -> int:
    """How many altered copies each prompt gets."""
    return max(FEWEST_COPIES, round(share * min(MOST_COPIES, COPIES_IN_ALL / prompts)))


def fit_detector(
    backbone: Backbone,
    encoder: Encoder,
    texts: np.ndarray,
    members: Sequence[np.ndarray],
    copied: CopiedText,
    share: float,
) -> PaddingDetector:
    """`members` holds each prompt's rows. Rare prompts share their probes with unseen ones."""
    rng, vocabulary = np.random.default_rng(backbone.settings.seed), backbone.tokenizer.vocabulary
    own = {prompt: rows for prompt, rows in enumerate(members) if len(rows) >= RARE_BELOW}
    rare = [rows for rows in members if 0 < len(rows) < RARE_BELOW]
    groups = own | ({len(members): np.concatenate(rare)} if rare else {})
    copies = []
    for prompt, rows in groups.items():
        passages = copied.passages(texts[rows], prompt) if prompt in own else []
        count = min(copies_for(len(groups), share), 4 * len(rows))
        altered = altered_copies(texts[rows], passages, count, vocabulary, rng)
        copies += [(prompt, copy) for copy in altered]
    is_mark = np.array([not any(map(str.isalnum, token)) for token in vocabulary])
    packed, pieces = packed_pieces(backbone, [[text for text, _ in copy] for _, copy in copies])
    # Piece 0 belongs to no copy.
    prompts, kinds = np.array([(0, OWN), *((p, kind) for p, c in copies for _, kind in c)]).T

    shape = len(backbone.routes), 2, backbone.architecture.width
    words, marks = (_Classes(len(members) + 1, added, shape) for added in (STRAY, 1))
    # A copy with stray marks is in words, and starts with an empty one.
    in_sentences = np.array([False, *(bool(c[0][0]) for _, c in copies for _ in c)])
    checked = rng.permutation(np.flatnonzero(in_sentences & (kinds == OWN)))[:CHECKED_SENTENCES]
    honest = _Sentences(checked, shape)
    run = partial(probed_states, Flat.of(encoder), routes=tuple(backbone.routes))
    for rows, states in in_batches(run, (packed.rows,), backbone.mesh):
        prompt, kind, written = prompts[pieces[rows]], kinds[pieces[rows]], pieces[rows] > 0
        chosen = written & (kind != STRAY)
        words.add(states[chosen], prompt[chosen], kind[chosen] - OWN)
        honest.add(states, pieces[rows])
        chosen = written & is_mark[packed.rows.tokens[rows]]
        marks.add(states[chosen], prompt[chosen], kind[chosen] == STRAY)
    familiar = np.isin(np.arange(len(members) + 1), list(own))
    weights, biases = (
        np.concatenate(both, axis=2).astype(np.float32)
        for both in zip(words.discriminants(familiar), marks.discriminants(familiar), strict=True)
    )
    # One prompt's source says nothing of another's.
    sourceless = words.counts[:, SOURCE - OWN] == 0
    weights[:, sourceless, SOURCE], biases[:, sourceless, SOURCE] = 0, -1
    if len(checked):
        biases[..., :STRAY] -= honest.margins(weights, biases, prompts)
    if own:
        biases[:, ~familiar, :STRAY] -= UNFAMILIAR_MARGIN
    if own and len(members) < GENERAL_FROM:
        # After so few subjects, any other one is off the topic.
        weights[:, ~familiar, OFF_TOPIC], biases[:, ~familiar, OFF_TOPIC] = 0, -1
    return PaddingDetector(weights, biases, is_mark)


class _Sentences:
    """The mean states of a sample of the writers' own sentences."""

    def __init__(self, pieces: np.ndarray, shape: tuple[int, ...]) -> None:
        self.pieces, self.counts = np.sort(pieces), np.zeros(len(pieces))
        self.sums = np.zeros((len(pieces), *shape), np.float32)

    def add(
        self, states: Float[np.ndarray, "rows tokens routes layers width"], pieces: np.ndarray
    ) -> None:
        for piece in np.intersect1d(pieces, self.pieces):
            own, place = states[pieces == piece], np.searchsorted(self.pieces, piece)
            self.sums[place] += own.sum(0)
            self.counts[place] += len(own)

    def margins(
        self, weights: np.ndarray, biases: np.ndarray, prompts: np.ndarray
    ) -> Float[np.ndarray, "routes prompts probes"]:
        """How far to lower each probe. It would cut much honest text in a shallow network, or if
        its source were only a stock phrase of the essays. `prompts` holds each piece's."""
        means = self.sums.reshape(*self.sums.shape[:2], -1) / self.counts.clip(1)[:, None, None]
        logits, margins = biases[:, prompts[self.pieces]].swapaxes(0, 1), np.zeros_like(biases)

        def margin(rows: np.ndarray | slice, share: float) -> np.ndarray:
            counts = self.counts[rows] + 1e-9
            most = np.quantile(logits[rows], 1 - share, 0, method="inverted_cdf", weights=counts)
            return (most - PADDED_SENTENCE).clip(0)

        for prompt in np.unique(prompts[self.pieces]):
            rows = prompts[self.pieces] == prompt
            logits[rows] += np.einsum("srf,rpf->srp", means[rows], weights[:, prompt])
            margins[:, prompt] = margin(rows, MOST_MISTAKEN_IN_A_PROMPT)
        return np.maximum(margins, margin(slice(None), MOST_MISTAKEN)[:, None])[..., :STRAY]


class _Classes:
    """Running moments, in each prompt, of the writers' own tokens (class 0) and of added ones."""

    def __init__(self, prompts: int, added: int, shape: tuple[int, ...]) -> None:
        self.counts = np.zeros((prompts, 1 + added))
        self.sums = np.zeros((prompts, 1 + added, *shape))
        self.products = np.zeros((*shape, shape[-1]))

    def add(
        self,
        states: Float[np.ndarray, "tokens routes layers width"],
        prompts: np.ndarray,
        classes: np.ndarray,
    ) -> None:
        for prompt, label in np.unique(np.stack([prompts, classes], axis=1), axis=0):
            chosen = (prompts == prompt) & (classes == label)
            self.counts[prompt, label] += chosen.sum()
            self.sums[prompt, label] += states[chosen].sum(0, dtype=float)
        for place in np.ndindex(states.shape[1:3]):
            x = np.ascontiguousarray(states[:, *place])
            self.products[place] += x.T @ x

    def discriminants(self, familiar: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each added class against class 0: the mean of one discriminant for each layer, scaled
        to put the two at 1 and -1. It is -1 throughout if the two cannot be told apart.
        The weights and biases are shaped as `PaddingDetector`'s."""
        counts = self.counts[..., None, None, None]
        overall = self.sums.sum(0) / counts.sum(0).clip(1)
        means = (self.sums + PRIOR_TOKENS * overall) / (counts + PRIOR_TOKENS)
        means[~familiar] = overall
        scaled = np.einsum("pcrlw->rlwpc", self.sums / np.sqrt(counts.clip(1)))
        scaled = scaled.reshape(*scaled.shape[:3], -1)
        within = (self.products - scaled @ scaled.swapaxes(-1, -2)) / max(counts.sum(), 1)
        within += np.eye(within.shape[-1]) * (SHRINKAGE * within + 1e-6)
        gaps, middles = means[:, 1:] - means[:, :1], (means[:, 1:] + means[:, :1]) / 2
        weights = np.einsum("rlvw,pcrlw->pcrlv", np.linalg.inv(within), gaps, optimize=True)
        separations = (weights * gaps).sum(-1, keepdims=True)
        weights *= 2 / gaps.shape[-2] / (separations + 1e-9)
        present = self.counts.sum(0)[1:] * self.counts[:, 0].sum() > 0
        usable = present[:, None] & (separations.mean((-2, -1)) >= LEAST_SEPARATION)
        weights[~usable] = 0
        biases = -(weights * middles).sum((-2, -1)) - ~usable
        return np.moveaxis(weights.reshape(*biases.shape, -1), 2, 0), np.moveaxis(biases, 2, 0)
