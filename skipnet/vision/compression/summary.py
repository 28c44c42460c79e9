"""A finished run's figures, which always describe the images that the command was last given."""

from dataclasses import dataclass
from typing import Any

from runkit.cli.console import say
from skipnet.vision.compression.head import with_class_names
from skipnet.vision.data.images import Images
from skipnet.vision.inference.evaluation import measure
from skipnet.vision.inference.results import Comparison, Head, Summary
from skipnet.vision.model.checkpoint import Model

_OF_IMAGES = ("top1", "top5", "images", "agreement")


@dataclass(frozen=True)
class EvalSet:
    images: Images | None
    key: str
    """A fingerprint of these images, and of any that judge the tolerance."""

    def figures(self, given: Model, head: Head, dense: Model, model: Model) -> Comparison:
        """Of the compressed model, with those of the `dense` and the `given` one inside."""
        before, dense_logits = measure(dense, self.images)
        after, logits = measure(model, self.images)
        given, as_given = with_class_names(given, head), before
        if given.fingerprint() != dense.fingerprint():
            known = self.images and self.images.known_to(given.card)
            as_given = measure(given, self.images if known else None)[0]
        found = Comparison(**after, dense=before, given=as_given, head=head, measured_on=self.key)
        if logits is not None and dense_logits is not None:
            found["agreement"] = float(100 * (logits.argmax(1) == dense_logits.argmax(1)).mean())
        return found


def updated(summary: Summary, figures: Comparison) -> Summary:
    """The rounds' models are gone, so their accuracy on other images moves to `superseded`."""
    pairs = (summary, figures), (summary["dense"], figures["dense"])
    same = all(old.get(key) == new.get(key) for old, new in pairs for key in _OF_IMAGES)
    if same and "measured_on" not in summary:  # The first release did not record its images.
        return {**summary, **figures}
    say("the validation images have changed, so the figures were measured again")
    curve = list(map(_without_accuracy, summary["curve"]))
    superseded = summary.get("superseded", dict(summary))
    return _without_accuracy(summary) | figures | {"curve": curve, "superseded": superseded}


def _without_accuracy(figures: Any) -> Any:
    return {key: value for key, value in figures.items() if key not in _OF_IMAGES}
