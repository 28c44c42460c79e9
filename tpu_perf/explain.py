"""python -m tpu_perf.explain"""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from runkit.cli.command import Options, run_command
from runkit.cli.console import table
from tpu_perf.display import marked
from tpu_perf.tuning.results import Explanation

TERMS_SHOWN = 15


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Show which groups of ops make one layout config slower than another, under a run's model."""

    file: Positional[Path]
    run: Path
    row: int = 0
    against: int | None = None
    """By default, the row that the model ranks first."""
    out: Path | None = None
    """The picture, a PNG. By default it goes in RUN/explanations/."""


def main(options: Flags) -> Explanation:
    from tpu_perf.tuning.explanation import explain

    out = options.out or options.run / "explanations" / f"{options.file.stem}_{options.row}.png"
    return explain(options.run, options.file, options.row, options.against, out)


def describe(result: Explanation) -> str:
    column = "of runtime" if result["is_runtime"] else "of differences"
    rows = {
        term["name"]: {
            "shape": "x".join(map(str, term["shape"])),
            "layouts": term["layouts"],
            "against": term["layouts_against"],
            column: f"{term['change'] if result['is_runtime'] else term['share']:+.2%}",
        }
        | ({"source": "; ".join(term["lines"][:3])} if term["lines"] else {})
        for term in result["terms"][:TERMS_SHOWN]
    }
    change = result["change"]
    order = "slower" if change > 0 else "faster" if change < 0 else "the same"
    predicted = f"{change:+.1%}" if result["is_runtime"] else order
    head = f"row {result['row']} against row {result['against']}: predicted {predicted}"
    if result["measured_change"] is not None:
        head += f"; measured {result['measured_change']:+.1%}"
    lines = [head, *([table(rows)] if rows else []), f"wrote {result['picture']}"]
    return marked("\n".join(lines), result)


if __name__ == "__main__":
    run_command(Flags, main, describe)
