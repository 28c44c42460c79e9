"""python -m tpu_perf.prepare"""

from dataclasses import dataclass

from runkit.cli.command import run_command
from tpu_perf.data.collection import Collection
from tpu_perf.display import describe_collections as describe
from tpu_perf.options import DataOptions
from tpu_perf.results import Counts


@dataclass(frozen=True, kw_only=True)
class Flags(DataOptions):
    """Prepare train and valid splits ahead of training, which otherwise does it itself."""

    collection: tuple[Collection, ...]


def main(flags: Flags) -> Counts:
    from tpu_perf.data.dataset import prepare_collections

    return prepare_collections(flags.collection, flags.data)


if __name__ == "__main__":
    run_command(Flags, main, describe)
