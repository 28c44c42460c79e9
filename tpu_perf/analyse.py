"""python -m tpu_perf.analyse"""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from runkit.cli.command import run_command
from runkit.cli.console import table
from tpu_perf.display import marked
from tpu_perf.options import ScoreOptions
from tpu_perf.results import Analysis

GROUPS_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class Flags(ScoreOptions):
    """Show where a ranking of one labelled layout file goes wrong, and which groups cause it."""

    file: Positional[Path]
    out: Path | None = None
    """A PNG of predicted against measured ranks, and of the groups' shares of the error."""
    graph_only: bool = False
    """Do not use how often each option occurs in the file."""


def main(flags: Flags) -> Analysis:
    from tpu_perf.research.errors import analyse

    return analyse(
        flags.file, flags.run, scores=flags.scores, picture=flags.out, graph_only=flags.graph_only
    )


def describe(result: Analysis) -> str:
    rows = {
        group["name"]: {
            "shape": "x".join(map(str, group["shape"])),
            "of the errors": f"{group['share']:.0%}",
            "worst option": group["layouts"],
            "called too slow": f"{group['bias']:+.0%}",
        }
        for group in result["groups"][:GROUPS_SHOWN]
    }
    head = {key: result[key] for key in ("kendall_tau", "distinct_tau", "unexplained")}
    picture = result["picture"] and f"wrote {result['picture']}"
    parts = table({result["name"]: head}), table(rows) if rows else "", picture
    return marked("\n".join(filter(None, parts)), result)


if __name__ == "__main__":
    run_command(Flags, main, describe)
