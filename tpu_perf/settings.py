"""Everything that decides what a training run produces."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from runkit.settings import LoopSettings
from tpu_perf.data.collection import Collection

LayerKind = Literal["attention", "gcn", "sage"]
LossName = Literal["listmle", "hinge", "mse"]
Rounds = Annotated[int, Field(ge=0, le=8)]


@dataclass(frozen=True)
class ModelSettings:
    """The network."""

    width: Annotated[int, Field(ge=1, le=2048)] = 64
    layer: LayerKind = "attention"
    context_rounds: Rounds = 2
    """Rounds of message passing that do not see the config, and so cost nothing per config."""
    hops: Rounds = 0
    """Layout: rounds of message passing that see the config."""
    graph: Literal["links", "whole"] = "links"
    """Layout: pass those messages among configurable nodes and their links, or among all nodes."""
    readout: Literal["sum", "pooled"] = "sum"
    """Layout: add up a cost per node, or give the mean node vector to a feed-forward layer."""
    shape_features: bool = True
    """Tell the model about padding waste, the roles of axes, and agreement between layouts."""
    candidate_frequency: bool = False
    """Layout: use how often a layout occurs in the file. Scores then depend on its other rows."""
    hidden_dtype: Literal["float32", "bfloat16"] = "float32"
    """Inputs of the hidden matmuls. A TPU rounds them to bfloat16 in either case."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    collection: tuple[Collection, ...] = ()
    """What to train on. Several layout collections train one model jointly."""
    loss: LossName = "listmle"
    """With mse, the model also predicts runtimes in seconds."""
    graphs_per_step: PositiveInt | None = None
    """Rounded up to a multiple of the device count. Default: 4 for layout, 32 for tile."""
    configs_per_graph: Annotated[int, Field(ge=2, le=1024)] | None = None
    """Configs of one graph in a step. Default: 1024 for layout, 128 for tile."""
    reuse: PositiveInt = 4
    """Steps that each numbered block of configs serves. Raise it if the device waits for input."""
    init_from: Path | None = None
    """Fine-tune this run. Its model settings replace the ones given here."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cross-validate by program over train and valid together, one run per fold."""
    fold: NonNegativeInt | None = None
    """Train only this fold, counting from 0."""
    model: ModelSettings = field(default_factory=ModelSettings)
    loop: LoopSettings = field(default_factory=LoopSettings)
