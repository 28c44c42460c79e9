"""Fits a run into --max-minutes, of which reading the essays can take more than training does."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from runkit.stopwatch import Stopwatch
from skipnet.essays.data.reading import Essays
from skipnet.essays.data.scales import Scale
from skipnet.essays.data.splits import Split
from skipnet.essays.model.backbone import Backbone
from skipnet.essays.model.encoder import Encoder
from skipnet.essays.model.lexical import LexicalFeatures
from skipnet.essays.training.probes import copies_for

USABLE, MOST_FOR_READING = 0.8, 0.7
FLOAT_COST = 2.6
"""Of a float32 pass, in int8 passes."""
PROBE_TOKENS, FEWEST_ESSAYS = 8000, 30


class Plan(TypedDict):
    minutes: float | None
    share: float


def plan(backbone: Backbone, lexical: LexicalFeatures, split: Split, prompts: int) -> Plan:
    """The minutes of tuning, and the share of the essays that the heads are fitted to."""
    if (minutes := backbone.settings.max_minutes) is None:
        return {"minutes": None, "share": 1}
    tokens = np.array([sum(map(len, windows)) for windows in backbone.windows(lexical)])
    probe = lexical.take(np.arange(1 + np.searchsorted(np.cumsum(tokens[:-1]), PROBE_TOKENS)))
    encoder = Encoder.trained(backbone.folder, {}, "int8", backbone.mesh)
    backbone.vectors(encoder, probe.take(np.arange(1)), backbone.routes)
    with Stopwatch() as watch:
        backbone.vectors(encoder, probe, backbone.routes)
    cost = tokens * watch.seconds / 60 / tokens[: len(probe.tokens)].sum()

    left = max(USABLE * minutes - cost[split.test].sum(), minutes / 10)
    reading = cost[split.train].sum() + (1 + FLOAT_COST) * cost[split.validation].sum()
    if backbone.settings.method != "paper":
        copy_tokens = min(tokens.mean(), backbone.window)
        reading += prompts * copies_for(prompts) * copy_tokens * cost.sum() / tokens.sum()
    share = min(1.0, float(MOST_FOR_READING * left / reading))
    return {"minutes": float(left - share * reading), "share": share}


def sample(
    essays: Essays, rows: np.ndarray, scales: Sequence[Scale], share: float, seed: int
) -> np.ndarray:
    """About `share` of `rows`, with enough left on every scale."""
    shuffled = np.random.default_rng(seed).permutation(rows)
    scored = [shuffled[scale.scored(essays.take(shuffled))] for scale in scales]
    kept = [found[: max(FEWEST_ESSAYS, round(share * len(found)))] for found in scored]
    return np.unique(np.concatenate(kept))
