"""python -m tpu_perf.replay"""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from runkit.cli.command import Options, run_command
from runkit.cli.console import table
from tpu_perf.display import marked
from tpu_perf.tuning.results import ReplayResult

METRICS_SHOWN = "kendall_tau", "distinct_tau", "unmeasured_tau", "top1_error", "top5_error"


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Rank a labelled layout file from a few of its runtimes. --json gives the scores."""

    file: Positional[Path]
    run: Path
    measurements: int = 64
    """The most runtimes to look at."""
    graph_only: bool = False
    """Do not use how often each option occurs in the file."""
    seed: int = 0


def main(options: Flags) -> ReplayResult:
    from tpu_perf.tuning.active.ranker import replay

    return replay(
        options.run,
        options.file,
        options.measurements,
        graph_only=options.graph_only,
        seed=options.seed,
    )


def describe(result: ReplayResult) -> str:
    name = f"after {len(result['measured_rows'])} measurements"
    return marked(table({name: {key: result.get(key) for key in METRICS_SHOWN}}), result)


if __name__ == "__main__":
    run_command(Flags, main, describe)
