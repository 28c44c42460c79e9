"""The default head: ridge regressions for each scale, with cut points fitted on validation."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.sparse.linalg import lsqr

from skipnet.essays.agreement import pearson
from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale
from skipnet.essays.model.wording import Wording

# Penalties are relative to a vector, or a bag of tokens, of length 1.
SURFACE_GAIN = 0.5
SHARED_PENALTY, BAG_PENALTY, IMITATION_PENALTY = 12, 3, 0.1
OWN_PENALTIES = (1.5, 4, 12, 40)
BAG_SHARES = (0.2, 0.35, 0.5, 0.65)
PRIOR_ESSAYS = 10
"""The weight of what is assumed, beside what a validation part or a new cohort shows."""


class Examples(NamedTuple):
    essays: Essays
    wording: Wording
    vectors: Float[np.ndarray, "essays width"]

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(self.essays.take(rows), self.wording.take(rows), self.vectors[rows])

    @property
    def features(self) -> Float[np.ndarray, "essays features"]:
        return np.hstack([self.wording.surface, self.vectors])


@dataclass(frozen=True)
class RidgeHead:
    """Estimates are in the scale's own units, stretched so that rounding applies the cut points."""

    weights: Float[np.ndarray, "scales features"]
    token_weights: Float[np.ndarray, "scales vocabulary"]
    biases: Float[np.ndarray, " scales"]
    rarity: Float[np.ndarray, " vocabulary"]
    shared: Float[np.ndarray, "columns features"]
    """What the prompts have in common, for one that was not seen."""
    typical: Float[np.ndarray, "columns 4"]
    """The mean and spread of `shared`'s output, and of a score as a share of its range."""

    def estimate(self, examples: Examples, index: int, scale: Scale) -> np.ndarray:
        by_tokens = _bags(examples.wording, self.rarity) @ self.token_weights[index]
        return examples.features @ self.weights[index] + by_tokens + self.biases[index]

    def estimate_unseen(self, examples: Examples, scale: Scale) -> np.ndarray:
        """Ranks the essays, and assumes that together they fill their range as others did."""
        merit = examples.features @ self.shared[scale.column]
        mean, spread, share_mean, share_spread = self.typical[scale.column]
        mean, spread = _moments(merit, mean, spread)
        return scale.score_at(share_mean + share_spread * (merit - mean) / spread)


def fit_ridge(train: Examples, validation: Examples, scales: Sequence[Scale]) -> RidgeHead:
    pieces = train.wording.pieces
    rarity = 1 + np.log((1 + pieces.shape[0]) / (1 + pieces.sum(0)))
    parts = [train.take(scale.scored(train.essays)) for scale in scales]
    checks = [validation.take(scale.scored(validation.essays)) for scale in scales]
    gains = _gains(parts)
    shared, typical = zip(
        *(
            _fit_shared(
                [(s, p) for s, p in zip(scales, parts, strict=True) if s.column == c], gains
            )
            for c in range(scales[-1].column + 1)
        ),
        strict=True,
    )
    fits = [
        _Fit.of(part, scale, gains, shared[scale.column], rarity)
        for scale, part in zip(scales, parts, strict=True)
    ]

    def merit(choice: tuple[int, float]) -> float:
        return sum(
            pearson(fit.estimate(check, *choice), check.essays.scores[:, fit.scale.column]) or 0
            for fit, check in zip(fits, checks, strict=True)
        )

    choice = max(itertools.product(range(len(OWN_PENALTIES)), BAG_SHARES), key=merit)
    rows = [
        fit.stretched(part, check, *choice)
        for fit, part, check in zip(fits, parts, checks, strict=True)
    ]
    weights, token_weights, biases = (np.array(column) for column in zip(*rows, strict=True))
    return RidgeHead(
        weights, token_weights.astype(np.float32), biases, rarity, *map(np.array, (shared, typical))
    )


def imitation(
    head: RidgeHead, full: Examples, fast: Examples, scales: Sequence[Scale]
) -> RidgeHead:
    """The head for other vectors of the same essays. `head`'s estimates have none of the raters'
    noise, so they teach it better than the scores would."""
    members = [scale.scored(full.essays) for scale in scales]
    gains = _gains([fast.take(rows) for rows in members])
    theirs, ours = full.features, fast.features

    def imitated(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Weights, and then the constant that they need."""
        targets = theirs[rows] @ weights
        found = gains * _ridge(_centred(ours[rows]) * gains, _centred(targets), IMITATION_PENALTY)
        return np.append(found, np.mean(targets - ours[rows] @ found))

    own = np.array(list(map(imitated, head.weights, members)))
    shared = np.array([imitated(weights, np.arange(len(ours))) for weights in head.shared])
    return replace(
        head,
        weights=own[:, :-1],
        biases=head.biases + own[:, -1],
        shared=shared[:, :-1],
        typical=head.typical - np.outer(shared[:, -1], [1, 0, 0, 0]),
    )


def beyond_surface(
    essays: Essays, wording: Wording, scales: Sequence[Scale]
) -> Float[np.ndarray, "essays columns"]:
    """Standardised scores, less what length and the like explain: what the network must learn."""
    left = np.full_like(essays.scores, np.nan)
    for scale in scales:
        rows = scale.scored(essays)
        surface = SURFACE_GAIN * _standard(wording.surface[rows])
        scores = _standard(essays.scores[rows, scale.column])
        left[rows, scale.column] = scores - surface @ _ridge(surface, scores, BAG_PENALTY)
    return left


class _Fit(NamedTuple):
    """Two regressions are blended, since the network has already fitted these essays and would
    leave nothing for the tokens to explain in a joint one."""

    scale: Scale
    by_vector: list[np.ndarray]
    """Weights on the features, for each of `OWN_PENALTIES`."""
    beside_tokens: np.ndarray
    by_token: np.ndarray
    rarity: np.ndarray

    @classmethod
    def of(
        cls, part: Examples, scale: Scale, gains: np.ndarray, shared: np.ndarray, rarity: np.ndarray
    ) -> "_Fit":
        centred, scores = _centred(part.features), _standard(part.essays.scores[:, scale.column])
        left = scores - centred @ shared
        by_vector = [shared + gains * _ridge(centred * gains, left, p) for p in OWN_PENALTIES]
        measures = part.wording.surface.shape[1]
        surface, constant = (centred * gains)[:, :measures], np.ones((len(scores), 1))
        design = sparse.hstack([surface, constant, _bags(part.wording, rarity)], format="csr")
        found = _ridge(design, scores, BAG_PENALTY)
        beside = gains * np.pad(found[:measures], (0, len(gains) - measures))
        return cls(scale, by_vector, beside, found[measures + 1 :], rarity)

    def blended(self, penalty: int, share: float) -> tuple[np.ndarray, np.ndarray]:
        weights = (1 - share) * self.by_vector[penalty] + share * self.beside_tokens
        return weights, share * self.by_token

    def estimate(self, examples: Examples, penalty: int, share: float) -> np.ndarray:
        weights, by_token = self.blended(penalty, share)
        return examples.features @ weights + _bags(examples.wording, self.rarity) @ by_token

    def stretched(
        self, part: Examples, check: Examples, penalty: int, share: float
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Regression shrinks towards the mean, and QWK is highest with people's own spread."""

        def moments(trained: np.ndarray, checked: np.ndarray) -> tuple[float, float]:
            return _moments(checked, trained.mean(), trained.std())

        mean, spread = moments(*(self.estimate(x, penalty, share) for x in (part, check)))
        human = moments(*(x.essays.scores[:, self.scale.column] for x in (part, check)))
        stretch = human[1] / spread
        weights, by_token = self.blended(penalty, share)
        return stretch * weights, stretch * by_token, human[0] - stretch * mean


def _fit_shared(
    parts: list[tuple[Scale, Examples]], gains: np.ndarray
) -> tuple[np.ndarray, list[float]]:
    design = np.vstack([_centred(part.features) * gains for _, part in parts])
    scores = [part.essays.scores[:, scale.column] for scale, part in parts]
    shared = gains * _ridge(design, np.concatenate(list(map(_standard, scores))), SHARED_PENALTY)
    merit = np.concatenate([part.features @ shared for _, part in parts])
    shares = [scale.share(given) for (scale, _), given in zip(parts, scores, strict=True)]
    typical = np.mean([(share.mean(), share.std()) for share in shares], axis=0)
    return shared, [merit.mean(), merit.std(), *typical]


def _gains(parts: list[Examples]) -> np.ndarray:
    """What puts each feature on the penalties' scale, by its spread within a prompt."""
    sizes = [len(part.vectors) for part in parts]
    variance = np.average([part.features.var(0) for part in parts], axis=0, weights=sizes)
    measures, width = parts[0].wording.surface.shape[1], parts[0].vectors.shape[1]
    return np.repeat([SURFACE_GAIN, width**-0.5], [measures, width]) / np.sqrt(variance + 1e-8)


def _bags(wording: Wording, rarity: np.ndarray) -> sparse.csr_array:
    """TF-IDF over which tokens occur."""
    lengths = np.sqrt(wording.pieces @ rarity**2) + 1e-9
    return sparse.diags_array(1 / lengths) @ wording.pieces @ sparse.diags_array(rarity)


def _ridge(
    design: np.ndarray | sparse.csr_array, targets: np.ndarray, penalty: float
) -> np.ndarray:
    return lsqr(design, targets, damp=np.sqrt(penalty), iter_lim=500)[0]


def _moments(values: np.ndarray, mean: float, spread: float) -> tuple[float, float]:
    """The mean and spread of `values`, drawn towards the given ones."""
    count = len(values) + PRIOR_ESSAYS
    mean = (values.sum() + PRIOR_ESSAYS * mean) / count
    return mean, np.sqrt((np.square(values - mean).sum() + PRIOR_ESSAYS * spread**2) / count) + 1e-9


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(0)


def _standard(x: np.ndarray) -> np.ndarray:
    return _centred(x) / (x.std(0) + 1e-9)
