"""The order of the steps, with each step replaced by a record of it."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from skipnet.vision.api import CompressSettings
from skipnet.vision.compression.judging import CONFIDENCE, Judge
from skipnet.vision.compression.strategies import Compression


@dataclass(frozen=True)
class Traced:
    history: str = ""
    quantisation: object = None

    def then(self, step):
        return replace(self, history=f"{self.history} {step}".strip())


@dataclass
class TracedSteps:
    settings: CompressSettings
    bounds: dict = field(default_factory=dict)
    cut_time: float = 0
    time_spent: float = 0
    dense: Traced = field(default_factory=Traced)
    baseline: Traced = field(default_factory=Traced)

    def prune(self, _, model, share):
        self.time_spent += self.cut_time
        return model.then(f"cut{share:.2g}")

    def calibrated(self, _, model):
        return model if model.quantisation else replace(model.then("quantise"), quantisation=True)

    def retrained(self, _, model, epochs, until, sparse=False):
        return model.then("sparsify" if sparse else "train") if epochs else model

    @property
    def stages(self):
        return self

    def measured(self, name, _):
        bound = self.bounds.get(name.removesuffix("_judged"), 0.5)
        return {"loss": bound - 0.5, "loss_bound": bound}


@pytest.mark.parametrize(
    ("strategy", "history"),
    [
        ("prune-first", "cut0.1 train cut0.2 train quantise train"),
        ("quantise-first", "quantise train cut0.1 train cut0.2 train"),
        ("joint", "quantise sparsify cut0.1 sparsify cut0.2 train"),
    ],
)
def test_each_strategy_has_its_order(strategy, history):
    steps = TracedSteps(CompressSettings(strategy=strategy, round_epochs=1, qat_epochs=1))
    assert Compression(steps, None).to_budget(0.2).history == history


def test_slow_rounds_are_merged_to_fit_the_time():
    steps = TracedSteps(CompressSettings(), cut_time=0.15)
    assert Compression(steps, None).to_budget(0.6).history == "cut0.1 cut0.5 cut0.6 train quantise"


@pytest.mark.parametrize(
    ("bounds", "history"),
    [
        ({"unpruned": 3}, ""),
        ({"unpruned": 1.2}, "quantise"),
        (
            {"pruned_19": 2, "pruned_28.5": 2, "pruned_28.5_recovered": 2},
            "cut0.095 cut0.19 train quantise",
        ),
    ],
)
def test_a_tolerance_keeps_the_last_model_that_passed(bounds, history):
    model, _ = Compression(TracedSteps(CompressSettings(), bounds), None).to_tolerance(None, [])
    assert model.history == history


@pytest.mark.parametrize("by_labels", [True, False])
def test_the_bound_covers_the_true_loss_of_a_calibrated_model(by_labels):
    rng = np.random.default_rng(0)
    dense = rng.normal(0, 3, (400_000, 4))
    labels, worse = (
        (dense + rng.gumbel(size=dense.shape)).argmax(1),
        dense + rng.normal(size=dense.shape),
    )
    loss = 100 * ((dense.argmax(1) == labels).mean() - (worse.argmax(1) == labels).mean())
    verdicts = [
        Judge(dense[part], labels[part] if by_labels else None).verdict(worse[part])
        for part in np.arange(len(dense)).reshape(-1, 400)
    ]
    assert np.mean([verdict["loss"] for verdict in verdicts]) == pytest.approx(loss, abs=0.15)
    assert (
        CONFIDENCE - 0.03 < np.mean([verdict["loss_bound"] >= loss for verdict in verdicts]) < 0.98
    )
