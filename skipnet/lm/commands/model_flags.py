"""The flags that choose a model and its skip policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from runkit.errors import UserError
from runkit.storage.files import read_text
from runkit.storage.paths import local_path
from skipnet.lm.training.settings import StageName
from skipnet.settings import Precision
from skipnet.transformer import policies

if TYPE_CHECKING:
    from skipnet.lm.language_model import LanguageModel
    from skipnet.lm.runs.trained import TrainedRun

_NEEDS = {
    "none": set(),
    "learned": {"threshold"},
    "static": {"skip"},
    "skipdecode": {"skip"},
    "calibrated": {"skip", "calibration"},
    "layers": {"layers"},
}


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """The model, and how it runs."""

    model: str | None = None
    """A Hugging Face name or a local folder: GPT-2, OPT, Falcon, Llama, Mistral or Qwen."""
    run: Path | None = None
    """A trained run, at the setting that it chose. Add --model if its base model has moved."""
    dense: bool = False
    """Use the run's dense baseline, which neither skips nor drafts."""
    stage: StageName | None = None
    """Use this stage's model from the run."""
    precision: Precision | None = None
    """By default float32, or the run's choice. int8 is the fastest."""
    policy: Literal["none", "learned", "static", "skipdecode", "calibrated", "layers"] | None = None
    """Which layers to skip: by default none, or the run's choice."""
    threshold: float | None = None
    """Use the run's controllers, and skip where their probability is above this."""
    skip: float | None = None
    """For static, skipdecode and calibrated: the share of layers to skip."""
    calibration: Path | None = None
    """For calibrated: a text on which to find the least useful layers."""
    layers: tuple[int, ...] | None = None
    """For layers: the ones to skip, counted from 0."""
    vocabulary: Path | None = None
    """Write only tokens that occur in this text, with a smaller output head."""
    whole_head: bool = False
    """Ignore the run's shortlist, for text outside the domain that it trained on."""
    lossless: bool = False
    """Give the float32 dense model's text, whatever the precision and the policy."""
    draft_tokens: int | None = None
    """How many tokens to draft in each pass, which changes the speed and never the text."""
    draft_head: Path | None = None
    """The --out of the draft command, if it was given one."""

    def load(self) -> tuple["LanguageModel", "TrainedRun | None"]:
        """The model under its skip policy, and the run that it came from."""
        self._check()
        from skipnet.lm.language_model import LanguageModel

        run, precision = None, "float32" if self.lossless else self.precision
        if self.run:
            from skipnet.lm.runs.trained import TrainedRun

            run = TrainedRun.open(self.run, self.model)
            learned: StageName | None = None if self.threshold is None else "joint"
            stage = "dense" if self.dense or self.lossless else self.stage or learned
            model = run.model(stage, precision, self.whole_head)
        else:
            model = LanguageModel.load(str(self.model), precision or "float32")
        if self.draft_head:
            model = model.with_draft_head(self.draft_head)
        model = model.drafting(0 if self.dense and self.draft_tokens is None else self.draft_tokens)
        if self.vocabulary:
            model = model.restricted_to(read_text(local_path(self.vocabulary)).splitlines(True))
        return model if self.lossless else model.using(self._policy(model)), run

    def named_policy(self) -> policies.Policy | None:
        """The skip policy that the flags name, if any. Only calibration loads the model."""
        self._check()
        return self.load()[0].policy if self.calibration else self._rule()

    def _check(self) -> None:
        if not self.run and (self.dense or self.stage or self.whole_head or not self.model):
            raise UserError(
                "give --model NAME or --run RUN; --dense, --stage and --whole-head need a run"
            )
        if self.dense and self.stage:
            raise UserError("--dense is --stage dense; give only one")
        policy = self.policy or ("none" if self.threshold is None else "learned")
        for flag in sorted(set().union(*_NEEDS.values())):
            if (getattr(self, flag) is None) == (flag in _NEEDS[policy]):
                verb = "needs" if flag in _NEEDS[policy] else "does not use"
                raise UserError(f"--policy {policy} {verb} --{flag}; see --help")

    def _policy(self, model: "LanguageModel") -> policies.Policy:
        if self.calibration and self.skip is not None:
            return model.least_useful_layers(read_text(local_path(self.calibration)), self.skip)
        return self._rule() or model.policy

    def _rule(self) -> policies.Policy | None:
        if self.threshold is not None:
            return policies.Learned(self.threshold)
        if self.layers is not None:
            return policies.FixedLayers(self.layers)
        if self.skip is None:
            return policies.NoSkipping() if self.policy else None
        return (policies.StaticCut if self.policy == "static" else policies.SkipDecode)(self.skip)
