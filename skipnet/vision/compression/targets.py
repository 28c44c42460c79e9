"""Meets a speed or a size, with the image size and the pruning that lose least."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypedDict

import numpy as np
from scipy.special import log_softmax

from runkit.cli.console import say
from runkit.errors import UserError
from skipnet.vision.compression.steps import Steps
from skipnet.vision.data.images import Images
from skipnet.vision.inference.classifier import BATCH_SIZE, Classifier
from skipnet.vision.inference.evaluation import images_per_second, onnx_logits
from skipnet.vision.inference.latency import seconds_per_mac
from skipnet.vision.model.channels import channel_groups
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import BASIS, IMAGE
from skipnet.vision.model.quantiser import Quantisation, QuantParams
from skipnet.vision.pruning.importance import Importance
from skipnet.vision.pruning.planning import PruningPlan, most_prunable, plan_pruning, pruned
from skipnet.vision.pruning.reconstruction import reconstructed
from skipnet.vision.quantisation.calibration import weight_params
from skipnet.vision.quantisation.export import to_onnx

MARGIN = 1.03
"""Each guess at the share to prune aims this far past the target."""
SIZE_MARGIN = 1.01
"""Calibration can add a few scales."""
SIZES = 7 / 8, 3 / 4, 5 / 8, 1 / 2
JUDGING_IMAGES, FITTING_IMAGES = 256, 64


class Choice(TypedDict):
    image_size: int
    share: float
    """Of the dense model's cost at that size."""
    quantised: bool
    prices: dict[str, float] | None
    """For a speed, each layer's seconds for one MAC."""


class _Trial(NamedTuple):
    dense: Model
    share: float


@dataclass
class Target:
    """`--speed-up` or `--megabytes`."""

    steps: Steps
    like: Quantisation | None
    """The dense model's, which tells the widths of the weights and the outputs that stay float."""
    _losses: dict[int, float] = field(default_factory=dict)

    def choose(self) -> Choice:
        """Raises a `UserError` if even the smallest model misses the target."""
        if self.like and self.steps.settings.speed_up and self._is_faster_in_float():
            say("this model is slower in int8 on this machine, so it stays in float32")
            self.like = None
        trials: list[_Trial] = []
        for dense in map(self.steps.dense.at, self._sizes()):
            if (share := self._least_share(dense)) is not None:
                trials.append(_Trial(dense, share))
            if share == 0:
                break
        if not trials:
            raise UserError(
                "even the smallest model misses that; ask for less --speed-up or more --megabytes, "
                "in a new --out"
            )
        best = trials.pop()
        # As the image grows, the loss falls and then rises. The least pruned are quickest to try.
        while trials and self._loss(best) > self._loss(trials[-1]):
            best = trials.pop()
        size = best.dense.card.preprocessing.size
        quantised = self.like is not None
        return Choice(image_size=size, share=best.share, quantised=quantised, prices=self._prices)

    def reached(self, model: Model) -> float:
        """The share of the target that the model would reach once it is quantised."""
        file, settings = to_onnx(self._as_if_quantised(model)), self.steps.settings
        if settings.megabytes:
            return settings.megabytes * 1e6 / len(file) / SIZE_MARGIN
        given, own = images_per_second([self._given, Classifier.of_onnx(file)], BATCH_SIZE)
        return own / given / (settings.speed_up or 1)

    def further(self, dense: Model, share: float, reached: float) -> float | None:
        """The next share to try, unless `share` was the most that can go."""
        most = most_prunable(dense, self.steps.settings.budget)
        return min(most, 1 - (1 - share) * reached / MARGIN) if share < most else None

    def _is_faster_in_float(self) -> bool:
        dense = self.steps.dense
        return replace(self, like=None).reached(dense) > self.reached(dense)

    def _sizes(self) -> list[int]:
        settings, dense = self.steps.settings, self.steps.dense
        own = dense.card.preprocessing.size
        if settings.image_size or settings.megabytes:
            return [own]
        # At other sizes, a strided layer would round its side up, and do more work than it needs.
        step = 32 if own >= 128 else 8
        smaller = {step * round(own * share / step) for share in SIZES}
        return [
            own,
            *sorted((x for x in smaller if 16 <= x < own and dense.takes(x)), reverse=True),
        ]

    def _least_share(self, dense: Model) -> float | None:
        share: float | None = 0.0
        model = dense
        while share is not None:
            if share:
                model = Model(pruned(dense.network, self._plan(dense, share)), dense.card)
            if (reached := self.reached(model)) >= 1:
                return share
            share = self.further(dense, share, reached)
        return None

    def _plan(self, dense: Model, share: float) -> PruningPlan:
        budget = self.steps.settings.budget
        limit = (1 - share) * dense.cost(budget)
        return plan_pruning(dense, self._importance, budget, limit, self._prices)

    def _loss(self, trial: _Trial) -> float:
        """Cross-entropy after one short round, against labels or else the given model's answers."""
        (dense, share), steps = trial, self.steps
        if (size := dense.card.preprocessing.size) not in self._losses:
            model = dense
            if share:
                plan = self._plan(dense, share)
                # These follow the judging images in the same order, where there are enough.
                images = steps.images.sample(JUDGING_IMAGES + FITTING_IMAGES, steps.settings.seed)
                images = images.take(np.arange(len(images))[-FITTING_IMAGES:])
                model = Model(reconstructed(dense, plan, images, steps.spared), dense.card)
            predicted = log_softmax(onnx_logits(model, self._judging), axis=1)
            self._losses[size] = -float(predicted[np.arange(len(predicted)), self._answers].mean())
            say(f"{size} pixels and {share:.0%} pruned: a loss of {self._losses[size]:.3f}")
        return self._losses[size]

    def _as_if_quantised(self, model: Model) -> Model:
        """With ranges that mean nothing, but the file's size and speed of calibrated ones."""
        if self.like is None:
            return model
        weights, means = {}, {}
        for name, (weight, _) in model.network.arrays.items():
            weights[name] = weight_params(
                np.asarray(weight), self.like.weights[name.removesuffix(BASIS)].bits
            )
            means[name] = np.zeros(weight.shape[2], np.float32)
        groups, activations = channel_groups(model.network), {}
        for node in model.network.graph:
            if node.name.endswith(BASIS):
                activations[node.name] = QuantParams.over(-1, 1, 8)
            for name in self.like.activations.keys() & {IMAGE, *node.outputs}:
                like = self.like.activations[name]
                scale = np.resize(like.scale, groups.width(node.name, {}))
                activations[name] = like._replace(scale=scale) if np.ndim(like.scale) else like
        return Model(model.network, model.card, Quantisation(weights, activations, means))

    @functools.cached_property
    def _given(self) -> Classifier:
        return Classifier.of_onnx(to_onnx(self.steps.baseline))

    @functools.cached_property
    def _prices(self) -> dict[str, float] | None:
        if self.steps.settings.budget != "macs":
            return None
        return seconds_per_mac(self._as_if_quantised(self.steps.dense))

    @functools.cached_property
    def _importance(self) -> Importance:
        return self.steps.importance(self.steps.dense, self.steps.settings.seed)

    @functools.cached_property
    def _judging(self) -> Images:
        return self.steps.images.sample(JUDGING_IMAGES, self.steps.settings.seed)

    @functools.cached_property
    def _answers(self) -> np.ndarray:
        if self._judging.classes:
            return self._judging.labels
        return self._given.logits(self._judging.sources).argmax(1)
