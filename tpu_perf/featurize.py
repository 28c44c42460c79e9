"""python -m tpu_perf.featurize"""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from runkit.cli.command import Options, run_command
from runkit.cli.console import table
from tpu_perf.tuning.results import FeaturizeResult


@dataclass(frozen=True, kw_only=True)
class Flags(Options):
    """Turn a TPUGraphs .pb file, or a serialised HLO module, into TPUGraphs arrays."""

    file: Positional[Path]
    out: Path
    """FILE.npz. A file of several kernels becomes the folder FILE/."""


def main(options: Flags) -> FeaturizeResult:
    from tpu_perf.tuning.featurising import featurize_file

    return featurize_file(options.file, options.out)


def describe(result: FeaturizeResult) -> str:
    return table(result["files"])


if __name__ == "__main__":
    run_command(Flags, main, describe)
