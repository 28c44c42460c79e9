"""Which layers a model can best do without."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from skipnet.lm.decoding.calibration import divergence, least_useful_layers
from skipnet.lm.training.packing import Packed, Packer
from skipnet.lm.training.pruning.repair import repaired_weights
from skipnet.lm.training.pruning.static_mask import mask_of, predict_without
from skipnet.lm.training.settings import TrainSettings
from skipnet.lm.training.tunable import Tunable, training_linear
from skipnet.transformer.policies import FixedLayers, running_layers

TRIAL_TOKENS = 4096
JUDGING_SHARE = 0.25


def best_mask(model: Tunable, packer: Packer, settings: TrainSettings, count: int) -> list[int]:
    """Of three masks, the one that a short repair best makes up for.

    They remove the top layers, the least missed ones, and the least missed of each equal span.
    """
    rows = packer.first_rows(TRIAL_TOKENS)
    judged, inner = max(1, round(JUDGING_SHARE * len(rows))), range(1, model.depth - 1)
    harm, quick_harm = _harm_to(model, rows[:judged]), _harm_to(model, rows[:judged:2])
    missed = {layer: quick_harm(model, [layer]) for layer in inner}.__getitem__
    masks = [
        top_layers(model, count),
        sorted(inner, key=missed)[:count],
        [min(span, key=missed) for span in np.array_split(inner, count)],
    ]

    def harm_after_repair(removed: tuple[int, ...]) -> float:
        running = running_layers(FixedLayers(removed), model.depth)
        weights = repaired_weights(model, running, rows[judged:] or rows)
        return harm(model.with_weights(weights, training_linear(settings)), removed)

    distinct = sorted({tuple(sorted(map(int, mask))) for mask in masks})
    return list(min(distinct, key=harm_after_repair))


def top_layers(model: Tunable, count: int) -> list[int]:
    """Those below the last. Losing them upsets a classifier most at first, yet it heals best."""
    return list(range(model.depth - 2, 0, -1))[:count]


def least_useful(model: Tunable, rows: list[Packed], count: int) -> list[int]:
    """The `count` layers without which the answers in `rows` change least, least useful first."""
    return least_useful_layers(partial(_harm_to(model, rows), model), model.depth, count)


def _harm_to(model: Tunable, rows: list[Packed]) -> Callable[[Tunable, Sequence[int]], float]:
    """How far another model, without some layers, diverges from this one's answers."""
    whole = [predict_without(model, row, mask_of((), model)) for row in rows]

    def harm(other: Tunable, removed: Sequence[int]) -> float:
        mask = mask_of(removed, model)
        gaps = (
            row.mean(divergence(own, predict_without(other, row, mask)))
            for row, own in zip(rows, whole, strict=True)
        )
        return float(sum(gaps))

    return harm
