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
from skipnet.essays.data.scales import RARE_BELOW, Scale, rows_to_learn_from, rubric_rows
from skipnet.essays.model.examples import Examples
from skipnet.essays.model.lexical import LexicalFeatures
from skipnet.essays.model.privacy import FEWEST_WRITERS

# Penalties are relative to a vector, or a bag of tokens, of length 1.
SURFACE_GAIN = 0.5
SHARED_PENALTY, BAG_PENALTY, DISTILLING_PENALTY = 12, 3, 0.1
OWN_PENALTIES = (1.5, 4, 12, 40)
BAG_SHARES = (0.2, 0.35, 0.5, 0.65)
PRIOR_ESSAYS = 10
"""The weight of what is assumed, beside what a validation part or a new prompt shows."""
RUBRIC_ESSAYS = 50
"""The weight of a rubric's head, beside a prompt's own."""
ENOUGH_TO_DISTIL = 200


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
    spreads: Float[np.ndarray, " scales"] | None = None
    """What a penalty of 1 costs. A scorer of format 1 has no penalties."""

    def estimate(self, examples: Examples, index: int | None, scale: Scale) -> np.ndarray:
        """Unrounded scores on the run's scale number `index`, or with None on an unseen one."""
        if index is None:
            return self._estimate_unseen(examples, scale)
        by_tokens = _bags(examples.lexical, self.rarity) @ self.token_weights[index]
        lost = 0 if self.spreads is None else self.spreads[index] * examples.penalties
        return examples.features @ self.weights[index] + by_tokens + self.biases[index] - lost

    def _estimate_unseen(self, examples: Examples, scale: Scale) -> np.ndarray:
        """Ranks the essays, and assumes that together they fill their range as others did."""
        outputs = examples.features @ self.shared[scale.column] - examples.penalties
        mean, spread, share_mean, share_spread = self.typical[scale.column]
        mean, spread = _moments(outputs, mean, spread)
        return scale.score_at(share_mean + share_spread * (outputs - mean) / spread)


def rarity_in(examples: Examples) -> Float[np.ndarray, " vocabulary"]:
    """The inverse document frequency of each token."""
    return 1 + np.log((1 + len(examples.essays)) / (1 + examples.essay_counts))


def fit_ridge(
    train: Examples, validation: Examples, scales: Sequence[Scale], rarity: np.ndarray
) -> RidgeHead:
    """Prompts on one rubric are also fitted as one. A prompt's head moves from that fit to its own
    as its essays grow in number, and a rare prompt has only the rubric's."""
    pooled, pooled_checks = (rubric_rows(part.essays, scales) for part in (train, validation))
    subsets: dict[Scale | int | None, _Subset] = {}
    rare: dict[int | None, list[Scale]] = {}
    own_shares = []
    for scale in scales:
        rows, whole = scale.scored(train.essays), pooled[scale.rubric]
        alone = len(rows) == len(whole)
        if alone or len(rows) >= RARE_BELOW:
            check = validation.take(scale.scored(validation.essays))
            subsets[scale] = _Subset(scale, train.take(rows), check)
        else:
            rare.setdefault(scale.rubric, []).append(scale)
        if not alone and scale.rubric not in subsets:
            check = validation.take(pooled_checks[scale.rubric])
            subsets[scale.rubric] = _Subset(scale, train.take(whole), check)
        own_shares.append(
            1 if alone else (scale in subsets) * len(rows) / (len(rows) + RUBRIC_ESSAYS)
        )

    # Each essay counts once in what all the prompts share.
    parts = [(key, subset.train) for key, subset in subsets.items() if isinstance(key, Scale)]
    for rubric, members in rare.items():
        if len(rows := rubric_rows(train.essays, members)[rubric]) > 1:
            parts.append((members[0], train.take(rows)))
    gains = gains_of([part for _, part in parts])
    by_column = [
        _fit_shared([(scale, part) for scale, part in parts if scale.column == column], gains)
        for column in range(1 + max(scale.column for scale in scales))
    ]
    shared, typical = map(np.array, zip(*by_column, strict=True))
    fits = {
        key: _Fit.of(part, scale, gains, shared[scale.column], rarity)
        for key, (scale, part, _) in subsets.items()
    }

    def correlation(choice: tuple[int, float]) -> float:
        return sum(
            (pearson(fits[key].estimate(check, *choice), check.essays.scores[:, scale.column]) or 0)
            * len(check.essays)
            for key, (scale, _, check) in subsets.items()
        )

    choice = max(itertools.product(range(len(OWN_PENALTIES)), BAG_SHARES), key=correlation)
    heads = {key: fits[key].calibrated(*subset[1:], *choice) for key, subset in subsets.items()}

    def head_of(scale: Scale, share: float) -> list[np.ndarray]:
        own, rubric = heads.get(scale), heads.get(scale.rubric)
        pairs = zip(own or rubric, rubric or own, strict=True)  # type: ignore[arg-type]
        return [share * mine + (1 - share) * common for mine, common in pairs]

    rows = map(head_of, scales, own_shares)
    weights, by_token, biases, spreads = map(np.array, zip(*rows, strict=True))
    by_token = by_token.astype(np.float32)
    return RidgeHead(weights, by_token, biases, rarity, shared, typical, spreads)


class _Subset(NamedTuple):
    """Essays that one regression is fitted to: a prompt's, or a rubric's."""

    scale: Scale
    train: Examples
    validation: Examples


def distil(head: RidgeHead, full: Examples, fast: Examples, scales: Sequence[Scale]) -> RidgeHead:
    """The head for other vectors of the same essays. `head`'s estimates have none of the raters'
    noise, so they teach it better than the scores would."""
    by_rows: dict[tuple[int, ...], list[int]] = {}
    for index, rows in enumerate(rows_to_learn_from(full.essays, scales, ENOUGH_TO_DISTIL)):
        by_rows.setdefault(tuple(rows), []).append(index)
    gains = gains_of([fast.take(np.array(rows)) for rows in by_rows])
    theirs, ours = full.features, fast.features

    def student(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For each row of `weights`: new ones, and then the constant that they need."""
        targets, design = theirs[rows] @ weights.T, _centred(ours[rows]) * gains
        normal = design.T @ design + DISTILLING_PENALTY * np.eye(len(gains))
        found = gains * np.linalg.solve(normal, design.T @ _centred(targets)).T
        return np.column_stack([found, np.mean(targets - ours[rows] @ found.T, axis=0)])

    own = np.zeros((len(scales), len(gains) + 1))
    for members, indices in by_rows.items():
        own[indices] = student(head.weights[indices], np.array(members))
    shared = student(head.shared, np.arange(len(ours)))
    return replace(
        head,
        weights=own[:, :-1],
        biases=head.biases + own[:, -1],
        shared=shared[:, :-1],
        typical=head.typical - np.outer(shared[:, -1], [1, 0, 0, 0]),
    )


def residual_targets(
    essays: Essays, lexical: LexicalFeatures, scales: Sequence[Scale]
) -> Float[np.ndarray, "essays columns"]:
    """Standardised scores, less what length and the like explain: what the network must learn."""
    left = np.full_like(essays.scores, np.nan)
    for scale, rows in zip(scales, rows_to_learn_from(essays, scales), strict=True):
        surface = SURFACE_GAIN * standard(lexical.surface[rows])
        scores = standard(essays.scores[rows, scale.column])
        own = essays.prompts[rows] == scale.prompt
        explained = surface @ _ridge(surface, scores, BAG_PENALTY)
        left[rows[own], scale.column] = (scores - explained)[own]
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
        centred, scores = _centred(part.features), standard(part.essays.scores[:, scale.column])
        left = (scores - centred @ shared) * (len(scores) >= FEWEST_WRITERS)
        by_vector = [shared + gains * _ridge(centred * gains, left, p) for p in OWN_PENALTIES]
        measures = part.lexical.surface.shape[1]
        surface, constant = (centred * gains)[:, :measures], np.ones((len(scores), 1))
        # A weight on a token that few essays use would give those essays' words away.
        usable = sparse.diags_array(1.0 * (part.essay_counts > 0))
        bags = _bags(part.lexical, rarity) @ usable
        design = sparse.hstack([surface, constant, bags], format="csr")
        found = _ridge(design, scores, BAG_PENALTY)
        beside = gains * np.pad(found[:measures], (0, len(gains) - measures))
        return cls(scale, by_vector, beside, found[measures + 1 :], rarity)

    def blended(self, penalty: int, share: float) -> tuple[np.ndarray, np.ndarray]:
        weights = (1 - share) * self.by_vector[penalty] + share * self.beside_tokens
        return weights, share * self.by_token

    def estimate(self, examples: Examples, penalty: int, share: float) -> np.ndarray:
        weights, by_token = self.blended(penalty, share)
        by_tokens = _bags(examples.lexical, self.rarity) @ by_token
        return examples.features @ weights + by_tokens - examples.penalties

    def calibrated(
        self, part: Examples, check: Examples, penalty: int, share: float
    ) -> tuple[np.ndarray, np.ndarray, float, float]:
        """Regression shrinks towards the mean, and QWK is highest with people's own spread."""
        trained, checked = (self.estimate(x, penalty, share) for x in (part, check))
        mean, spread = _moments(checked, trained.mean(), trained.std())
        trained, checked = (x.essays.scores[:, self.scale.column] for x in (part, check))
        human = _moments(checked, trained.mean(), trained.std())
        stretch = human[1] / spread
        weights, by_token = self.blended(penalty, share)
        return stretch * weights, stretch * by_token, human[0] - stretch * mean, stretch


def _fit_shared(
    parts: list[tuple[Scale, Examples]], gains: np.ndarray
) -> tuple[np.ndarray, list[float]]:
    design = np.vstack([_centred(part.features) * gains for _, part in parts])
    scores = [part.essays.scores[:, scale.column] for scale, part in parts]
    shared = gains * _ridge(design, np.concatenate(list(map(standard, scores))), SHARED_PENALTY)
    outputs = np.concatenate([part.features @ shared for _, part in parts])
    shares = [scale.share(given) for (scale, _), given in zip(parts, scores, strict=True)]
    typical = np.mean([(share.mean(), share.std()) for share in shares], axis=0)
    return shared, [outputs.mean(), outputs.std(), *typical]


def gains_of(parts: list[Examples]) -> np.ndarray:
    """What puts each feature on the penalties' scale, by its spread within a prompt."""
    sizes = [len(part.vectors) for part in parts]
    variance = np.average([part.features.var(0) for part in parts], axis=0, weights=sizes)
    measures, width = parts[0].lexical.surface.shape[1], parts[0].vectors.shape[1]
    return np.repeat([SURFACE_GAIN, width**-0.5], [measures, width]) / np.sqrt(variance + 1e-8)


def _bags(lexical: LexicalFeatures, rarity: np.ndarray) -> sparse.csr_array:
    """TF-IDF over which tokens occur."""
    lengths = np.sqrt(lexical.occurs @ rarity**2) + 1e-9
    return sparse.diags_array(1 / lengths) @ lexical.occurs @ sparse.diags_array(rarity)


def _ridge(design: np.ndarray | sparse.csr_array, y: np.ndarray, penalty: float) -> np.ndarray:
    return lsqr(design, y, damp=np.sqrt(penalty), iter_lim=500)[0]


def _moments(values: np.ndarray, mean: float, spread: float) -> tuple[float, float]:
    """The mean and spread of `values`, drawn towards the given ones."""
    count = len(values) + PRIOR_ESSAYS
    mean = (values.sum() + PRIOR_ESSAYS * mean) / count
    return mean, np.sqrt((np.square(values - mean).sum() + PRIOR_ESSAYS * spread**2) / count) + 1e-9


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(0)


def standard(x: np.ndarray) -> np.ndarray:
    return _centred(x) / (x.std(0) + 1e-9)
