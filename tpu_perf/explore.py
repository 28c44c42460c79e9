"""python -m tpu_perf.explore"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import Result, run_command
from tpu_perf.data.collection import COLLECTIONS, Collection
from tpu_perf.display import describe_collections
from tpu_perf.options import DataOptions


@dataclass(frozen=True, kw_only=True)
class Flags(DataOptions):
    """Print each collection's size, and plot its opcodes and runtimes."""

    collection: tuple[Collection, ...] = COLLECTIONS
    out: Path = Path("runs/explore")
    """The folder for the plots."""


def main(options: Flags) -> Result:
    from tpu_perf.jobs.exploration import explore

    return explore(options.data, options.out, options.collection)


def describe(result: Result) -> str:
    return describe_collections(result)


if __name__ == "__main__":
    run_command(Flags, main, describe)
