"""A finished run's figures, which always describe the images that the command was last given."""

from dataclasses import dataclass

from runkit.cli.console import say
from runkit.storage.rundir import Record
from skipnet.vision.data.images import Images
from skipnet.vision.inference.evaluation import measure
from skipnet.vision.model.checkpoint import Model

_OF_IMAGES = ("top1", "top5", "images", "agreement")


@dataclass(frozen=True)
class Validation:
    images: Images | None
    fingerprint: str
    """Of these images, and of any that judge the tolerance."""

    def figures(self, given: Model, dense: Model, model: Model) -> Record:
        """Of the compressed model, with those of the `dense` and the `given` one inside."""
        before, dense_logits = measure(dense, self.images)
        after, logits = measure(model, self.images)
        if logits is not None and dense_logits is not None:
            after["agreement"] = float(100 * (logits.argmax(1) == dense_logits.argmax(1)).mean())
        answerable = self.images if self.images and self.images.known_to(given.card) else None
        same = given.fingerprint() == dense.fingerprint()
        return after | {
            "dense": before,
            "given": before if same else measure(given, answerable)[0],
            "measured_on": self.fingerprint,
        }


def updated(summary: Record, figures: Record) -> Record:
    """The rounds' models are gone, so their accuracy on other images moves to `superseded`."""
    if "measured_on" not in summary and all(
        old.get(key) == new.get(key)
        for old, new in ((summary, figures), (summary["dense"], figures["dense"]))
        for key in _OF_IMAGES
    ):
        return summary | figures  # An earlier release did not record which images it measured.
    say("the validation images have changed, so the figures were measured again")
    return (
        _without_accuracy(summary)
        | figures
        | {
            "curve": list(map(_without_accuracy, summary["curve"])),
            "superseded": summary.get("superseded", summary),
        }
    )


def _without_accuracy(figures: Record) -> Record:
    return {key: value for key, value in figures.items() if key not in _OF_IMAGES}
