"""python -m tpu_perf.predict"""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional, UseAppendAction

from runkit.cli.command import Options, run_command
from runkit.cli.console import table
from tpu_perf.display import marked
from tpu_perf.results import Prediction

ROWS_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Score every config of one file; lower is faster. --json gives all the scores."""

    file: Positional[Path]
    run: UseAppendAction[list[Path]]
    """A run directory. Repeat the flag for an ensemble."""
    graph_only: bool = False
    """Do not use how often each option occurs in the file."""


def main(flags: Flags) -> Prediction:
    from tpu_perf.jobs.scoring import predict

    return predict(flags.run, flags.file, flags.graph_only)


def describe(result: Prediction) -> str:
    rows = {}
    for row in result["ranking"][:ROWS_SHOWN]:
        rows[f"row {row}"] = {"score": f"{result['scores'][row]:.6f}"}
        if "runtime_seconds" in result:
            rows[f"row {row}"]["seconds"] = f"{result['runtime_seconds'][row]:.6g}"
    return marked(f"the fastest of {len(result['scores']):,} configs\n{table(rows)}", result)


if __name__ == "__main__":
    run_command(Flags, main, describe)
