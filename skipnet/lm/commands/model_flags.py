"""The flags that choose a model and its skip policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from runkit.errors import UserError
from runkit.files import read_text
from skipnet.lm import policies
from skipnet.settings import Precision

if TYPE_CHECKING:
    from skipnet.lm.language_model import LanguageModel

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

    model: str
    """A Hugging Face name or a local folder: GPT-2, OPT, Falcon or Llama."""
    precision: Precision = "float32"
    """int8 is the fastest."""
    policy: Literal["none", "learned", "static", "skipdecode", "calibrated", "layers"] = "none"
    """Which layers to skip."""
    threshold: float | None = None
    """For learned: skip where the controller's probability is above this."""
    skip: float | None = None
    """For static, skipdecode and calibrated: the share of layers to skip."""
    calibration: Path | None = None
    """For calibrated: a text on which to find the least useful layers."""
    layers: tuple[int, ...] | None = None
    """For layers: the ones to skip, counted from 0."""
    vocabulary: Path | None = None
    """Write only tokens that occur in this text, with a smaller output head."""

    def load(self) -> "LanguageModel":
        needed = _NEEDS[self.policy]
        for flag in sorted(set().union(*_NEEDS.values())):
            if (getattr(self, flag) is None) == (flag in needed):
                verb = "needs" if flag in needed else "does not use"
                raise UserError(f"--policy {self.policy} {verb} --{flag}; see --help")

        from skipnet.lm.language_model import LanguageModel

        model = LanguageModel.load(self.model, self.precision)
        if self.vocabulary:
            model = model.restricted_to(read_text(self.vocabulary).splitlines(keepends=True))
        return model.using(self._policy(model))

    def _policy(self, model: "LanguageModel") -> policies.Policy:
        if self.threshold is not None:
            return policies.Learned(self.threshold)
        if self.layers is not None:
            return policies.FixedLayers(self.layers)
        if self.skip is None:
            return policies.NoSkipping()
        if self.calibration:
            return model.least_useful_layers(read_text(self.calibration), self.skip)
        return (policies.StaticCut if self.policy == "static" else policies.SkipDecode)(self.skip)
