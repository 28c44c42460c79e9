"""Flags and output that the commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runkit.cli.command import Options, Result
from runkit.cli.console import table
from skipnet.essays.report.verdict import in_words
from skipnet.essays.settings import EssayColumns
from skipnet.settings import Precision

if TYPE_CHECKING:
    from skipnet.essays.scorer import Scorer

_SHOWN = ("essays", "qwk", "human_qwk", "length_only_qwk", "exact", "adjacent", "pearson", "smd")


@dataclass(frozen=True, kw_only=True)
class RunFlags(Options):
    run: Path
    prompt: str | None = None
    """The prompt of all the essays, in place of a column."""
    precision: Precision | None = None
    """By default, what validation chose."""
    dense: bool = False
    """Run every layer, whatever validation chose."""
    model: str | None = None
    """Where the pretrained model is now, if its folder has moved."""
    anchors: Path | None = None
    """A table of 20 or more marked essays for each prompt that the run has not seen."""

    def scorer(self, columns: EssayColumns) -> "Scorer":
        from skipnet.essays.scorer import Scorer

        skipping = False if self.dense else None
        own = Scorer.load(self.run, precision=self.precision, skipping=skipping, model=self.model)
        return own.anchored(self.anchors, columns, self.prompt) if self.anchors else own


def describe_report(report: Result) -> str:
    rows = {f"prompt {name[:30]}": row for name, row in report["prompts"].items()}
    rows |= {"mean": report} | {f"mean of {name}": row for name, row in report["traits"].items()}
    lines = [
        in_words(report["verdict"]),
        table({name: {key: row[key] for key in _SHOWN} for name, row in rows.items()}),
        "mean QWK {qwk:.3f}, 95% interval {qwk_interval[0]:.3f} to {qwk_interval[1]:.3f}; "
        "{flagged:.1%} flagged for review".format(**report),
    ]
    return "\n".join([*lines, f"wrote {report['page']}"])
