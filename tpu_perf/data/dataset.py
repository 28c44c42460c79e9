"""The training and validation graphs of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_perf.data.folds import held_out_programs, program_of
from tpu_perf.data.prepared import PreparedGraph, prepare
from tpu_perf.data.source import find_files


@dataclass(frozen=True)
class Dataset:
    train: list[PreparedGraph]
    valid: list[PreparedGraph]
    fingerprint: str
    held_out: list[str] | None = None

    @classmethod
    def load(cls, collections: Sequence[str], data: str | Path | None) -> "Dataset":
        graphs: dict[str, list[PreparedGraph]] = {"train": [], "valid": []}
        fingerprints = []
        for collection in collections:
            for split, files in zip(graphs, find_files(data, collection, [*graphs]), strict=True):
                prepared, fingerprint = prepare(collection, split, files)
                graphs[split] += prepared
                fingerprints.append(fingerprint)
        return cls(graphs["train"], graphs["valid"], "-".join(fingerprints))

    @property
    def simulated(self) -> bool:
        return any(graph.entry.simulated for graph in self.train + self.valid)

    def fold(self, folds: int, fold: int) -> "Dataset":
        programs = {g: program_of(g.collection, g.entry.name) for g in self.train + self.valid}
        held_out = held_out_programs(programs.values(), folds, fold)
        train = [graph for graph, program in programs.items() if program not in held_out]
        valid = [graph for graph, program in programs.items() if program in held_out]
        return Dataset(train, valid, self.fingerprint, held_out)


def prepare_collections(
    collections: Sequence[str], data: str | Path | None = None
) -> dict[str, Any]:
    """Put the train and valid splits in the cache, and count what they hold."""
    datasets = {collection: Dataset.load([collection], data) for collection in collections}
    counts = {
        collection: {
            "train_graphs": len(dataset.train),
            "valid_graphs": len(dataset.valid),
            "train_configs": sum(graph.entry.configs for graph in dataset.train),
        }
        for collection, dataset in datasets.items()
    }
    return {"collections": counts, "simulated": any(d.simulated for d in datasets.values())}
