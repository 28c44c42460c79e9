"""A head for a new prompt, from what the run's prompts share and a few marked essays."""

from dataclasses import replace

import numpy as np

from skipnet.essays.data.scales import Scale
from skipnet.essays.heads.intervals import Intervals
from skipnet.essays.heads.marking import Marker
from skipnet.essays.heads.ridge import RidgeHead, gains_of, standard
from skipnet.essays.model.examples import Examples

FEWEST_ANCHORS = 20
PENALTY = 3
SHARED_WEIGHT = 0.6
"""The correlation with people's scores that the shared head is taken to have."""
SURFACE_SHARE = 0.3
"""Length counts alike in every prompt, so a few anchors should hardly move its weights."""


def anchored(head: RidgeHead, anchors: Examples, scale: Scale) -> Marker:
    """The shared head, corrected by ridge regression on the anchors. Each anchor's estimate from
    the others gives the stretch to people's spread, and the intervals."""
    human, features = anchors.essays.scores[:, 0], anchors.features
    gains, mean = gains_of([anchors]), features.mean(0)
    gains[: anchors.lexical.surface.shape[1]] *= SURFACE_SHARE
    design, shared = (features - mean) * gains, head.shared[0]
    prior = SHARED_WEIGHT * shared / ((features @ shared).std() + 1e-9)
    target = standard(human)
    solver = np.linalg.solve(design @ design.T + PENALTY * np.eye(len(design)), design).T
    weights = prior + gains * (solver @ (target - (features - mean) @ prior))
    leverage = np.einsum("ij,ji->i", design, solver) + 1 / len(design)
    left_out = target - (target - (features - mean) @ weights) / (1 - leverage)
    left_out -= anchors.penalties

    stretch = human.std() / (left_out.std() + 1e-9)
    offset = human.mean() - stretch * left_out.mean()
    own = replace(
        head,
        weights=stretch * weights[None],
        token_weights=np.zeros_like(head.token_weights[:1]),
        biases=np.array([offset - stretch * mean @ weights]),
        spreads=np.array([stretch]),
    )
    estimates = offset + stretch * left_out[:, None]
    return Marker(scale, own, 0, Intervals.fit(anchors.essays, estimates, [scale]))
