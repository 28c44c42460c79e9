"""Scores configs with a trained run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from runkit.errors import UserError
from runkit.rundir import MANIFEST, RunDirectory
from runkit.settings import parse
from tpu_perf.data.collection import kind_of
from tpu_perf.data.graph import Graph, Kind
from tpu_perf.data.npz import read_npz
from tpu_perf.model import buckets
from tpu_perf.model.network import Block, Encoder, Network, trainable
from tpu_perf.settings import TrainSettings

SYSTEM = "tpu_perf"

type Scores = Float[np.ndarray, " configs"]
type Runs = str | Path | Sequence[str | Path]


class Scorer:
    """Runs a network over any number of configs, in blocks of a few shapes."""

    def __init__(self, network: Network, shapes: Sequence[buckets.Sizes] = ()) -> None:
        self.network = network
        self._shapes = buckets.GrowingShapes(shapes)
        self._forward = jax.jit(network.scores)

    def blocks(self, encoder: Encoder, configs: np.ndarray) -> Iterator[tuple[Block, int]]:
        while len(configs):
            block, count = encoder.block(configs)
            yield buckets.pad(block, self._shapes.choose(buckets.sizes_of(block))), count
            configs = configs[count:]

    def score_blocks(self, params: Any, blocks: Iterable[tuple[Block, int]]) -> Scores:
        """The device scores one block while the host makes the next."""
        pending: list[tuple[jax.Array, int]] = []
        for block, count in blocks:
            if pending:
                pending[-1][0].block_until_ready()
            pending.append((self._forward(params, block), count))
        return np.concatenate([np.asarray(scores, float)[:count] for scores, count in pending])


@dataclass(frozen=True)
class Ranker:
    """One trained run."""

    run: RunDirectory
    settings: TrainSettings
    scorer: Scorer
    params: Any

    @classmethod
    def load(cls, path: str | Path) -> "Ranker":
        run = RunDirectory.open(Path(path), SYSTEM)
        settings = parse(TrainSettings, run.description["settings"], run.path / MANIFEST)
        network = Network(kind_of(settings.collection[0]), settings.model)
        params = jax.device_put(run.best_params(trainable(network.initial_params))["network"])
        return cls(run, settings, Scorer(network), params)

    @property
    def kind(self) -> Kind:
        return self.scorer.network.kind

    def score(self, graph: Graph, configs: np.ndarray) -> Scores:
        blocks = self.scorer.blocks(self.scorer.network.encoder(graph), configs)
        return self.scorer.score_blocks(self.params, blocks)

    def state_costs(self, block: Block) -> Float[np.ndarray, " states"]:
        """Of a layout run with the sum readout."""
        costs = jax.jit(lambda params, block: self.scorer.network.module(params).state_costs(block))
        padded = buckets.pad(block, buckets.GrowingShapes().choose(buckets.sizes_of(block)))
        return np.asarray(costs(self.params, padded), float)


def load_rankers(runs: Runs) -> list[Ranker]:
    """A cross-validation folder stands for all of its folds."""
    paths = [Path(runs)] if isinstance(runs, str | Path) else [Path(run) for run in runs]
    if not paths:
        raise UserError("--run needs at least one run directory")
    return [Ranker.load(run) for path in paths for run in sorted(path.glob("fold-*")) or [path]]


def trained_on(rankers: Sequence[Ranker], collection: str) -> list[Ranker]:
    return [ranker for ranker in rankers if collection in ranker.settings.collection]


class Ensemble:
    """One or more runs for the same kind of data."""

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
        return cls(load_rankers(runs))

    def score(self, graph: Graph, configs: np.ndarray) -> Scores:
        """Lower is faster. Only runs that predict seconds share a scale; others vote by rank."""
        scores = [member.score(graph, configs) for member in self.members]
        if len(scores) > 1 and not self.gives_seconds:
            scores = [np.searchsorted(np.sort(own), own) / len(own) for own in scores]
        return np.mean(scores, axis=0)

    def predict(self, file: str | Path) -> dict[str, Any]:
        graph, configs = read_npz(file, self.kind)
        scores = self.score(graph, configs.values)
        result = {
            "scores": scores.tolist(),
            "ranking": np.argsort(scores, kind="stable").tolist(),
            "simulated": self.simulated or graph.simulated,
        }
        return result | ({"runtime_seconds": np.exp(scores).tolist()} if self.gives_seconds else {})


def predict(runs: Runs, file: str | Path) -> dict[str, Any]:
    """`scores` for each row of the file, lower being faster, and the rows' `ranking`."""
    return Ensemble.load(runs).predict(file)
