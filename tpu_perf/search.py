"""python -m tpu_perf.search"""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from runkit.cli.command import Options, run_command
from tpu_perf.display import marked
from tpu_perf.tuning.results import SearchResult


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Find the best layout under a run's model, beyond the file's rows. --json gives the config."""

    file: Positional[Path]
    run: Path
    seconds: float = 10
    """With a per-node network, stop improving after about this long."""


def main(options: Flags) -> SearchResult:
    from tpu_perf.tuning.search import search

    return search(options.run, options.file, options.seconds)


def describe(result: SearchResult) -> str:
    text = (
        "score {score:.6f}, against {best_listed_score:.6f} for row {best_listed_row}, "
        "from which it differs at {nodes_changed:,} nodes".format(**result)
    )
    return marked(text + "; none is better under this model" * result["exact"], result)


if __name__ == "__main__":
    run_command(Flags, main, describe)
