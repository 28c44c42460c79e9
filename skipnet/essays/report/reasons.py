"""Why an essay got its score, beside marked essays on the same prompt."""

from typing import NamedTuple

import numpy as np

from skipnet.essays.heads.marking import Marker
from skipnet.essays.model.examples import Examples
from skipnet.essays.model.lexical import RATES, WORD_LENGTH, WORDS

NONE = -1


class Reasons(NamedTuple):
    """The three parts are in points of the scale. They add up to the essay's estimate less the
    marked essays' mean estimate."""

    length: np.ndarray
    mechanics: np.ndarray
    content: np.ndarray
    above: np.ndarray
    below: np.ndarray
    """The most similar marked essay that both people and the scorer put on that side, or NONE."""


def reasons_for(marker: Marker, essays: Examples, marked: Examples) -> Reasons:
    """The head is linear, so its estimate splits exactly."""
    scale, head, place, _ = marker
    own, theirs = (head.estimate(x, place, scale) for x in (essays, marked))
    surface, usual = essays.lexical.surface, marked.lexical.surface.mean(0)
    weights = head.weights[place, : len(usual)]  # type: ignore[union-attr]
    # A longer essay has more commas. Only those beyond the usual rate are mechanics.
    unusual = surface[:, RATES] - usual[RATES] * surface[:, [WORDS]] / usual[WORDS]
    mechanics = unusual @ weights[RATES] + (surface - usual)[:, WORD_LENGTH] * weights[WORD_LENGTH]
    length = (surface - usual) @ weights - mechanics

    vectors = [x.vectors - marked.vectors.mean(0) for x in (essays, marked)]
    directions = vectors[1] / (np.linalg.norm(vectors[1], axis=1, keepdims=True) + 1e-9)
    human, nearest = marked.essays.scores[:, scale.column], np.full((2, len(own)), NONE)
    for row, (vector, given) in enumerate(zip(vectors[0], scale.nearest(own), strict=True)):
        similarity = directions @ vector
        for side, sign in enumerate((1, -1)):
            beyond = (sign * (human - given) > 0) & (sign * (theirs - own[row]) > 0)
            if beyond.any():
                nearest[side, row] = np.where(beyond, similarity, -np.inf).argmax()
    return Reasons(length, mechanics, own - theirs.mean() - length - mechanics, *nearest)
