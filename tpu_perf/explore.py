"""python -m tpu_perf.explore"""

from dataclasses import dataclass
from pathlib import Path

from runkit.cli.command import run_command
from tpu_perf.data.collection import COLLECTIONS, Collection
from tpu_perf.display import describe_collections as describe
from tpu_perf.options import DataOptions
from tpu_perf.results import Counts


@dataclass(frozen=True, kw_only=True)
class Flags(DataOptions):
    """Print each collection's size, and plot its opcodes and runtimes."""

    collection: tuple[Collection, ...] = COLLECTIONS
    out: Path = Path("runs/explore")
    """The folder for the plots."""


def main(flags: Flags) -> Counts:
    from tpu_perf.jobs.exploration import explore

    return explore(flags.data, flags.out, flags.collection)


if __name__ == "__main__":
    run_command(Flags, main, describe)
