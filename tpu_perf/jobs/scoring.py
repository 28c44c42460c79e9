"""Scores configs with a trained run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit.errors import UserError
from runkit.settings import parse
from runkit.storage.paths import local_path
from runkit.storage.rundir import MANIFEST, Record, RunDirectory
from tpu_perf.data.collection import kind_of
from tpu_perf.data.graph import Graph, Kind
from tpu_perf.data.reading.npz import read_npz
from tpu_perf.data.reading.ties import tied_groups
from tpu_perf.jobs.scorer import Scorer, Scores
from tpu_perf.model.grouped.encoder import GroupEncoder
from tpu_perf.model.grouped.frequency import shows_a_search
from tpu_perf.model.grouped.groups import Groups
from tpu_perf.model.grouped.table import CostTable, Trust
from tpu_perf.model.network import Network, trainable
from tpu_perf.results import Prediction
from tpu_perf.settings import TrainSettings

SYSTEM = "tpu_perf"

type Runs = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Ranker:
    """One trained run."""

    run: RunDirectory
    settings: TrainSettings
    scorer: Scorer
    params: Any
    trust: Trust

    @classmethod
    def load(cls, path: str | Path) -> "Ranker":
        run = RunDirectory.open(path, SYSTEM)
        settings = parse(TrainSettings, run.description["settings"], run.path / MANIFEST)
        network = Network(kind_of(settings.collection[0]), settings.model)
        params = jax.device_put(run.best_params(trainable(network.initial_params))["network"])
        return cls(run, settings, Scorer(network), params, trust_in(run.best_record() or {}))

    @property
    def kind(self) -> Kind:
        return self.scorer.network.kind

    @property
    def is_grouped(self) -> bool:
        return self.scorer.network.is_grouped

    @property
    def needs_frequency(self) -> bool:
        """A per-node network that trained on frequencies has no graph-only mode."""
        asked = self.kind == "layout" and self.settings.model.candidate_frequency
        return bool(asked) and not self.is_grouped

    def score(self, graph: Graph, configs: np.ndarray, frequency: bool = False) -> Scores:
        """Lower is faster. `frequency` allows the use of the options' frequencies in the file."""
        if self.is_grouped and graph.groups is not None:
            # These configs may part ops that the graph's own file ties.
            groups = tied_groups(configs, within=graph.groups)
            graph = graph if np.array_equal(groups, graph.groups) else replace(graph, groups=groups)
        encoder = self.scorer.network.encoder(graph, frequency)
        return self.scorer.score(self.params, self.trust, encoder, configs)

    def table(self, graph: Graph, frequency: bool = False) -> CostTable:
        """Of a run with the group network."""
        encoder = self.scorer.network.encoder(graph, frequency)
        assert isinstance(encoder, GroupEncoder)
        return self.scorer.table(self.params, self.trust, encoder)


def trust_in(best_record: Record) -> Trust:
    """A group network's best weights are stored with their trust and their programs."""
    if "programs" not in best_record:
        return Trust()
    return Trust(best_record["validation"]["trust"], frozenset(best_record["programs"]))


def load_rankers(runs: Runs) -> list[Ranker]:
    """A cross-validation folder stands for all of its folds."""
    paths = [local_path(run) for run in ([runs] if isinstance(runs, str | Path) else runs)]
    if not paths:
        raise UserError("--run needs at least one run directory")
    return [Ranker.load(run) for path in paths for run in sorted(path.glob("fold-*")) or [path]]


def trained_on(rankers: Sequence[Ranker], collection: str) -> list[Ranker]:
    return [ranker for ranker in rankers if collection in ranker.settings.collection]


class Ensemble:
    """One or more runs for the same kind of data. `load` it once to score many files."""

    def __init__(self, members: Sequence[Ranker]) -> None:
        self.members, self.kind = members, members[0].kind
        for member in members:
            if member.kind != self.kind:
                raise UserError(
                    f"{member.run.path}: a {member.kind} run cannot join a {self.kind} run; "
                    "give runs of one kind"
                )
        self.gives_seconds = all(member.settings.loss == "mse" for member in members)
        self.simulated = any(member.run.description["simulated"] for member in members)

    @classmethod
    def load(cls, runs: Runs) -> "Ensemble":
        """Read trained runs.

        Args:
            runs: One run directory, several, or a folder of cross-validation folds.

        Raises:
            UserError: If one is not a run with weights, or they mix tile and layout.
        """
        return cls(load_rankers(runs))

    @property
    def collections(self) -> list[str]:
        return sorted({name for member in self.members for name in member.settings.collection})

    def allows_frequency(self, graph_only: bool) -> bool:
        """Refuses `graph_only` where a member has no such mode."""
        for member in self.members:
            if graph_only and member.needs_frequency:
                raise UserError(
                    f"{member.run.path}: its network always uses frequencies; train a run with "
                    "the group network for --graph-only"
                )
        return not graph_only

    def uses_frequency(self, graph: Graph) -> bool:
        """Whether allowing frequencies changes this graph's scores."""
        learned = any(m.is_grouped and m.settings.model.candidate_frequency for m in self.members)
        return learned and shows_a_search(Groups(graph))

    def score(self, graph: Graph, configs: np.ndarray, frequency: bool = False) -> Scores:
        """Lower is faster. Only runs that predict seconds share a scale; others vote by rank."""
        scores = [member.score(graph, configs, frequency) for member in self.members]
        if len(scores) > 1 and not self.gives_seconds:
            scores = [np.searchsorted(np.sort(own), own) / len(own) for own in scores]
        return np.mean(scores, axis=0)

    def score_both_ways(self, graph: Graph, configs: np.ndarray, frequency: bool) -> list[Scores]:
        """The scores, and then those from the graph alone if they differ."""
        modes = [True, False] if frequency and self.uses_frequency(graph) else [False]
        return [self.score(graph, configs, mode) for mode in modes]

    def predict(self, file: str | Path, graph_only: bool = False) -> Prediction:
        """Score every config of a file. The arguments, result and errors are `predict`'s."""
        graph, configs = read_npz(file, self.kind)
        frequency = self.allows_frequency(graph_only) and self.uses_frequency(graph)
        scores = self.score(graph, configs.values, frequency)
        result: Prediction = {
            "scores": scores.tolist(),
            "ranking": np.argsort(scores, kind="stable").tolist(),
            "used_frequency": frequency or any(member.needs_frequency for member in self.members),
            "simulated": self.simulated or graph.simulated,
        }
        if self.gives_seconds:
            result["runtime_seconds"] = np.exp(scores).tolist()
        return result


def predict(runs: Runs, file: str | Path, graph_only: bool = False) -> Prediction:
    """Score every config of one file.

    Args:
        runs: One run, or several to ensemble.
        file: A TPUGraphs file, with or without labels.
        graph_only: Do not use how often each option occurs in a file that comes from a search.

    Returns:
        `scores`, one for each row and lower for a faster one, and the rows' `ranking`.

    Raises:
        UserError: If a run or the file cannot be read, or they are of different kinds.
    """
    return Ensemble.load(runs).predict(file, graph_only)
