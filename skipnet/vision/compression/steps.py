"""The steps of a compression. Each is a stage of the run, from one model to the next."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from runkit.cli.console import say
from runkit.settings import LoopSettings
from runkit.storage.rundir import RunDirectory
from skipnet.vision.compression.head import LinearProbe, with_class_names
from skipnet.vision.compression.stages import Stages
from skipnet.vision.compression.training import Objective, train
from skipnet.vision.data.images import Images
from skipnet.vision.inference.matching import in_words
from skipnet.vision.inference.results import Head
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import BASIS
from skipnet.vision.model.network import ConvNet
from skipnet.vision.pruning.importance import Importance, by_fisher, by_magnitude
from skipnet.vision.pruning.low_rank import factorised
from skipnet.vision.pruning.planning import plan_pruning, pruned
from skipnet.vision.pruning.reconstruction import reconstructed
from skipnet.vision.quantisation.calibration import calibrate
from skipnet.vision.quantisation.rounding import with_compensated_rounding
from skipnet.vision.quantisation.widths import mixed_widths, uniform_widths
from skipnet.vision.settings import FLOAT_BITS, CompressSettings

FEWEST_IMAGES_PER_CLASS = 10
SPARED_SALIENCY = 20
IMAGES_PER_MINUTE = 48
"""Of a time budget: the most calibration images that it affords."""
NEW_CLASS_LABEL_WEIGHT = 0.3
FINETUNE_UNTIL = 0.3
"""A share of the time budget."""
AVERAGE_DECAY = 0.95


@dataclass(frozen=True)
class Steps:
    stages: Stages
    settings: CompressSettings
    images: Images
    """Labelled for the dense model."""
    head: Head
    dense: Model
    """What is pruned, and what retraining imitates: in float32, for images of the run's size."""
    baseline: Model
    """What a loss is measured against: the model as it was given, if it keeps its head."""
    prices: Mapping[str, float] | None = None
    """Pruning weighs each layer's MACs by these."""

    @classmethod
    def beginning(
        cls, stages: Stages, s: CompressSettings, images: Images, given: Model, start: Model
    ) -> "Steps":
        """Makes the dense model from `start`, which is `given` in float32 at the run's size."""
        probe = LinearProbe(start, images, s.seed)
        if images.known_to(start.card):
            head = probe.choose_head(s.new_head)
        else:
            # A run that an earlier release began may have replaced the head already.
            new_head = stages.has_begun("head") or s.new_head
            found = stages.measured("matching", lambda: probe.choose_head(new_head), val=False)
            head = Head(kept=found["kept"], outputs=found["outputs"])
        if head["kept"]:
            if head["outputs"]:
                say(f"keeping the model's head, whose output {in_words(head['outputs'])}")
            dense, baseline = (with_class_names(model, head) for model in (start, given))
            return cls(stages, s, images.labelled_for(dense.card), head, dense, baseline)
        say(f"fitting a new head to the {len(images.classes)} classes")
        model = stages.model("head", lambda _: probe.with_new_head())
        steps = cls(stages, s, images, head, model, model)
        loss = Objective(model.card.preprocessing, labels=1)
        model = steps._trained(
            "finetune", model, loss, s.finetune_epochs, s.finetune_rate, FINETUNE_UNTIL
        )
        return replace(steps, dense=model, baseline=model)

    @property
    def time_spent(self) -> float:
        """As a share of the budget."""
        return sum(self.stages.seconds.values()) / 60 / (self.settings.max_minutes or math.inf)

    def prune(self, name: str, model: Model, share: float) -> Model:
        """To `share` less than the dense model's cost. A quantised model stays quantised."""

        def make(_: RunDirectory) -> Model:
            s, smaller = self.settings, model.dequantised()
            seed, limit = s.seed + len(self.stages.seconds), (1 - share) * self.dense.cost(s.budget)
            if s.low_rank:
                part = limit + (1 - s.low_rank) * (smaller.cost(s.budget) - limit)
                images = self._sample(1 / 2, seed)
                network = factorised(smaller, images, s.budget, part, self.spared, seed)
                smaller = Model(network, model.card)
            if smaller.cost(s.budget) > limit:
                smaller = Model(self._narrowed(smaller, limit, seed), model.card)
            return smaller if model.quantisation is None else self._calibrated(smaller)

        return self.stages.model(name, make)

    def _narrowed(self, model: Model, limit: float, seed: int) -> ConvNet:
        s = self.settings
        plan = plan_pruning(model, self.importance(model, seed), s.budget, limit, self.prices)
        if s.reconstruct:
            return reconstructed(model, plan, self._sample(1, seed), self.spared)
        return pruned(model.network, plan)

    def importance(self, model: Model, seed: int) -> Importance:
        if self.settings.importance == "fisher":
            importance = by_fisher(model, self._sample(1 / 2, seed), seed)
        else:
            importance = by_magnitude(model.network)
        return importance.sparing(self.spared, SPARED_SALIENCY)

    def calibrated(self, name: str, model: Model) -> Model:
        """Quantised, with no training, unless it already is or must stay in float32."""
        if model.quantisation is not None or self.settings.bits == FLOAT_BITS:
            return model
        return self.stages.model(name, lambda _: self._calibrated(model))

    def retrained(
        self, name: str, model: Model, epochs: float, until: float, sparse: bool = False
    ) -> Model:
        """By distillation from the dense model, until at most that share of the time budget."""
        s = self.settings
        rate = s.retrain_rate if model.quantisation is None else s.qat_rate
        default = 0 if model.card.imagenet or not self.images.classes else NEW_CLASS_LABEL_WEIGHT
        labels = default if s.label_weight is None else s.label_weight
        sparsity = s.sparsity_weight if sparse else 0
        loss = Objective(model.card.preprocessing, labels, s.rounding_weight, sparsity)
        return self._trained(name, model, loss, epochs, rate, until)

    def _trained(
        self, name: str, model: Model, loss: Objective, epochs: float, rate: float, until: float
    ) -> Model:
        if not epochs or self.time_spent >= until:
            return model
        s = self.settings
        loop = LoopSettings(
            seed=s.seed + len(self.stages.seconds),
            steps=math.ceil(epochs * len(self.images) / s.batch_size),
            max_minutes=s.max_minutes and s.max_minutes * (until - self.time_spent),
            learning_rate=rate,
            weight_decay=0,
            average_decay=AVERAGE_DECAY,
        )
        teacher, spared = (self.dense.network, self.spared) if loss.labels < 1 else (None, ())
        make = partial(train, model, teacher, self.images, loss, loop, s.batch_size, spared)
        return self.stages.model(name, make, trains=True)

    def _calibrated(self, model: Model) -> Model:
        s, images = self.settings, self._sample(1 / 4, self.settings.seed)
        widths = uniform_widths(model, s.bits)
        if s.mean_bits:
            widths = mixed_widths(model, images, s.bits, s.mean_bits)
        quantisation = calibrate(model, images, widths, s.activation_bits)
        network = with_compensated_rounding(model.network, quantisation)
        return Model(network, model.card, quantisation)

    def _sample(self, share: float, seed: int) -> Images:
        affordable = IMAGES_PER_MINUTE * (self.settings.max_minutes or math.inf)
        most = min(self.settings.calibration_images, affordable)
        return self.images.sample(max(8, int(share * most)), seed)

    @property
    def spared(self) -> frozenset[str]:
        spare = self.settings.spare_last_stage
        if spare is None:
            images = min(self.settings.calibration_images, len(self.images))
            spare = images < FEWEST_IMAGES_PER_CLASS * len(self.dense.card.classes)
        names = self.dense.network.graph.class_specific() if spare else frozenset()
        return names | {name + BASIS for name in names}
