"""python -m tpu_perf.prepare"""

from dataclasses import dataclass

from runkit.cli.command import Result, run_command
from tpu_perf.data.collection import Collection
from tpu_perf.display import describe_collections
from tpu_perf.options import DataOptions


@dataclass(frozen=True, kw_only=True)
class Flags(DataOptions):
    """Prepare train and valid splits ahead of training, which otherwise does it itself."""

    collection: tuple[Collection, ...]


def main(options: Flags) -> Result:
    from tpu_perf.data.dataset import prepare_collections

    return prepare_collections(options.collection, options.data)


def describe(result: Result) -> str:
    return describe_collections(result)


if __name__ == "__main__":
    run_command(Flags, main, describe)
