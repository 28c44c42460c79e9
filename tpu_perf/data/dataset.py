"""The training and validation graphs of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runkit.cli.console import say
from runkit.errors import UserError
from runkit.storage.paths import local_path
from tpu_perf.data.folds import held_out_programs, program_of
from tpu_perf.data.prepared import PreparedGraph, prepare
from tpu_perf.data.source import find_files
from tpu_perf.results import Counts


@dataclass(frozen=True)
class Dataset:
    train: list[PreparedGraph]
    valid: list[PreparedGraph]
    fingerprint: str
    held_out: list[str] | None = None

    @classmethod
    def load(cls, collections: Sequence[str], data: str | Path | None) -> "Dataset":
        """The train and valid splits. The valid split may be missing."""
        graphs: dict[str, list[PreparedGraph]] = {"train": [], "valid": []}
        fingerprints, data = [], data and local_path(data)
        for collection in collections:
            splits = find_files(data, collection, [*graphs], optional=["valid"])
            for split, files in zip(graphs, splits, strict=True):
                if files:
                    prepared, fingerprint = prepare(collection, split, files)
                    graphs[split] += prepared
                    fingerprints.append(fingerprint)
        return cls(graphs["train"], graphs["valid"], "-".join(fingerprints))

    @property
    def simulated(self) -> bool:
        return any(graph.entry.simulated for graph in self.train + self.valid)

    def fold(self, folds: int, fold: int) -> "Dataset":
        """Pools both splits, and validates on the programs that this fold holds out."""
        graphs = self.train + self.valid
        held_out = held_out_programs(map(_program, graphs), folds, fold)
        train = [graph for graph in graphs if _program(graph) not in held_out]
        valid = [graph for graph in graphs if _program(graph) in held_out]
        return Dataset(train, valid, self.fingerprint, held_out)

    def with_validation(self) -> "Dataset":
        """A collection that has no valid split validates on a fifth of its programs."""
        unvalidated = {g.collection for g in self.train} - {g.collection for g in self.valid}
        held_out: set[str] = set()
        for collection in sorted(unvalidated):
            programs = {_program(g) for g in self.train if g.collection == collection}
            if len(programs) == 1:
                raise UserError(
                    f"{collection} has no valid split, and only one program to train on; add "
                    "another program, or a valid folder beside train"
                )
            own = held_out_programs(programs, min(5, len(programs)), 0)
            say(f"{collection} has no valid split, so held out of train: {', '.join(own)}")
            held_out.update(own)
        moved = [graph for graph in self.train if _program(graph) in held_out]
        train = [graph for graph in self.train if _program(graph) not in held_out]
        return Dataset(train, self.valid + moved, self.fingerprint)


def _program(graph: PreparedGraph) -> str:
    return program_of(graph.collection, graph.entry.name)


def prepare_collections(collections: Sequence[str], data: str | Path | None = None) -> Counts:
    """Put the train and valid splits in the cache, as training otherwise does on first use.

    Args:
        collections: Such as "layout:xla:default".
        data: The folder of TPUGraphs files. By default they are downloaded.

    Returns:
        Each collection's `train_graphs`, `valid_graphs` and distinct `train_configs`.

    Raises:
        UserError: If a train split is missing, or a file is damaged.
    """
    datasets = {collection: Dataset.load([collection], data) for collection in collections}
    counts: dict[str, dict[str, int | str]] = {
        collection: {
            "train_graphs": len(dataset.train),
            "valid_graphs": len(dataset.valid),
            "train_configs": sum(graph.entry.configs for graph in dataset.train),
        }
        for collection, dataset in datasets.items()
    }
    return {"collections": counts, "simulated": any(d.simulated for d in datasets.values())}
