"""The order of the steps: to a given budget, or as far as a tolerance allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from runkit.cli.console import say
from skipnet.vision.compression.judging import Judge
from skipnet.vision.compression.steps import Steps
from skipnet.vision.compression.targets import Target
from skipnet.vision.data.images import Images
from skipnet.vision.inference.evaluation import measure, onnx_logits
from skipnet.vision.inference.results import Round, Verdict
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.settings import FLOAT_BITS

ROUNDS_UNTIL, RECOVERY_UNTIL, QAT_UNTIL = 0.55, 0.85, 0.93
"""Shares of a time budget."""
ROUND_TRAINING = 0.05
FURTHEST = 0.95
MOST_EXTRA_ROUNDS = 3


@dataclass
class Compression:
    steps: Steps
    val: Images | None
    """Only reported. Nothing is chosen by it."""
    curve: list[Round] = field(default_factory=list)

    def to_budget(self, prune: float) -> Model:
        """Removes that share of the cost."""
        return self._concluded(self._rounds(prune), prune)

    def to_target(self) -> Model:
        """Meets the speed or the size in the settings."""
        steps = self.steps
        target = Target(steps, steps.calibrated("dense_calibrated", steps.dense).quantisation)
        choice = steps.stages.measured("choice", target.choose, val=False)
        say("taking {image_size} pixels, and pruning {share:.0%}".format(**choice))
        settings = replace(
            steps.settings, bits=steps.settings.bits if choice["quantised"] else FLOAT_BITS
        )
        dense = steps.dense.at(choice["image_size"])
        steps = replace(steps, settings=settings, dense=dense, prices=choice.get("prices"))
        target = Target(steps, target.like if choice["quantised"] else None)
        return replace(self, steps=steps)._to_share(target, choice["share"])

    def _to_share(self, target: Target, share: float) -> Model:
        steps, model = self.steps, self._rounds(share)
        # Several rounds remove other channels than the one that was timed did.
        for _ in range(MOST_EXTRA_ROUNDS if share else 0):
            check = partial(lambda model: {"reached": target.reached(model)}, model)
            reached = steps.stages.measured(f"{_name(share)}_timed", check, val=False)["reached"]
            if reached >= 1 or not (further := target.further(steps.dense, share, reached)):
                break
            model = self._round(model, share := further, last=True)
        return self._concluded(model, share)

    def to_tolerance(self, judge: Judge, images: Images) -> tuple[Model, Verdict]:
        """Each round must pass, at once or after retraining. The first that does not ends it."""
        steps, tolerance = self.steps, self.steps.settings.tolerance

        def judged(name: str, model: Model) -> tuple[Model, Verdict]:
            finished = self._finished(name, model)
            verdict = steps.stages.measured(
                f"{name}_judged", lambda: judge.verdict(onnx_logits(finished, images))
            )
            say(name + ": loses {loss:.1f} points, and at most {loss_bound:.1f}".format(**verdict))
            self._add_to_curve(name, finished, verdict)
            return finished, verdict

        model, round_time = self._opening(), 0.0
        best = judged("unpruned", model)
        if best[1]["loss"] > tolerance:
            say("even unpruned it loses more than --tolerance, so the model is not compressed")
            return steps.baseline, {**best[1], "loss": 0.0, "loss_bound": 0.0}
        if best[1]["loss_bound"] > tolerance:
            say(
                f"{len(images)} images cannot show a loss under --tolerance, so nothing is pruned; "
                "add images, or give --prune"
            )
            return best
        for share in self._shares(FURTHEST):
            if (spent := steps.time_spent) + round_time > QAT_UNTIL:
                break
            model = self._round(model, share, last=False)
            candidate, round_time = judged(_name(share), model), steps.time_spent - spent
            if candidate[1]["loss_bound"] > tolerance:
                name = f"{_name(share)}_recovered"
                model = self._recovered(name, model)
                if (candidate := judged(name, model))[1]["loss_bound"] > tolerance:
                    break
            best = candidate
        return best

    def _rounds(self, prune: float) -> Model:
        """Rounds are skipped where time is short."""
        model, shares, round_time = self._opening(), list(self._shares(prune)), 0.0
        for index, share in enumerate(shares):
            spent = self.steps.time_spent
            if share == prune or spent + round_time * (len(shares) - index) < ROUNDS_UNTIL:
                model = self._round(model, share, last=share == prune)
                rounded = self.steps.calibrated(f"{_name(share)}_calibrated", model)
                self._add_to_curve(_name(share), rounded)
                round_time = self.steps.time_spent - spent
        return model

    def _concluded(self, model: Model, prune: float) -> Model:
        if prune:
            model = self._recovered("recovered", model)
        return self._finished("final", model)

    def _opening(self) -> Model:
        steps = self.steps
        if steps.settings.strategy == "prune-first":
            return steps.dense
        model = steps.calibrated("first_calibrated", steps.dense)
        if steps.settings.strategy == "joint":
            return model
        return steps.retrained("first_qat", model, self._qat_epochs, ROUNDS_UNTIL)

    def _round(self, model: Model, share: float, last: bool) -> Model:
        steps, name, joint = self.steps, _name(share), self.steps.settings.strategy == "joint"
        if not joint:
            model = steps.prune(name, model, share)
        epochs = steps.settings.round_epochs if joint or not last else 0
        until = min(steps.time_spent + ROUND_TRAINING, RECOVERY_UNTIL)
        model = steps.retrained(f"{name}_retrained", model, epochs, until, sparse=joint)
        return steps.prune(name, model, share) if joint else model

    def _recovered(self, name: str, model: Model) -> Model:
        return self.steps.retrained(name, model, self.steps.settings.recover_epochs, RECOVERY_UNTIL)

    def _finished(self, name: str, model: Model) -> Model:
        if model.quantisation is not None or self.steps.settings.bits == FLOAT_BITS:
            return model
        model = self.steps.calibrated(f"{name}_calibrated", model)
        return self.steps.retrained(f"{name}_qat", model, self._qat_epochs, QAT_UNTIL)

    def _shares(self, total: float) -> Iterator[float]:
        """Equal rounds, none larger than the step."""
        rounds = math.ceil(total / self.steps.settings.prune_step - 1e-9)
        return (total * (number / rounds) for number in range(1, rounds + 1))

    def _add_to_curve(self, name: str, model: Model, verdict: Verdict | None = None) -> None:
        found = self.steps.stages.measured(f"{name}_measured", lambda: measure(model, self.val)[0])
        self.curve.append({"stage": name, **found, **(verdict or {})})

    @property
    def _qat_epochs(self) -> float:
        s = self.steps.settings
        needed = min(s.bits, s.activation_bits) < 8 or s.strategy == "quantise-first"
        return float(needed) if s.qat_epochs is None else s.qat_epochs


def _name(share: float) -> str:
    return f"pruned_{100 * share:.3g}"
