"""Everything that decides what a training run produces."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from tyro.constructors import PrimitiveConstructorSpec

from runkit.settings import LoopSettings
from tpu_perf.data.collection import Collection

LayerKind = Literal["attention", "gcn", "sage"]
LossName = Literal["listmle", "hinge", "mse"]
Rounds = Annotated[int, Field(ge=0, le=8)]
Switch = Annotated[
    bool | None,
    PrimitiveConstructorSpec(
        nargs="*",
        metavar="[True|False]",
        choices=("True", "False"),
        instance_from_str=lambda words: words != ["False"],
        is_instance=lambda value: value is None or isinstance(value, bool),
        str_from_instance=lambda value: [str(value)],
    ),
]
"""Unset, or on or off. As a flag with no value, it is on."""


@dataclass(frozen=True)
class ModelSettings:
    """The architecture and size of the network."""

    network: Literal["groups", "nodes"] | None = None
    """Layout: a cost for each option of each group of tied ops, or a state for each node, as in
    the paper. Default: groups, unless hops, graph or readout is set."""
    width: Annotated[int, Field(ge=1, le=2048)] = 64
    layer: LayerKind = "attention"
    context_rounds: Rounds = 2
    """Rounds of message passing that do not see the config, and so cost nothing per config."""
    hops: Rounds = 0
    """Nodes: rounds of message passing that see the config."""
    graph: Literal["links", "whole"] = "links"
    """Nodes: pass those messages among configurable nodes and their links, or among all nodes."""
    readout: Literal["sum", "pooled"] = "sum"
    """Nodes: add up a cost per node, or give the mean node vector to a feed-forward layer."""
    shape_features: bool = True
    """Tell the model about padding waste, the roles of axes, and agreement between layouts."""
    candidate_frequency: Switch = None
    """Layout: use how often each option occurs in a file that comes from a search. Default: on
    for groups on a default collection."""
    hidden_dtype: Literal["float32", "bfloat16"] = "float32"
    """Inputs of the hidden matmuls. A TPU rounds them to bfloat16 in either case."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """What to train on, and how. Each field is also a flag of `train`, and a key of a recipe."""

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
    """Fine-tune this run. It keeps its model, and a model setting that differs is an error."""
    trust: Annotated[float, Field(ge=0, le=1)] | None = None
    """Groups: the network's weight against the prior's on a new program. Default: chosen on five
    or more validation programs, or else the number of training programs over 32."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cross-validate by program over train and valid together, one run per fold."""
    fold: NonNegativeInt | None = None
    """Train only this fold, counting from 0."""
    model: ModelSettings = field(default_factory=ModelSettings)
    loop: LoopSettings = field(default_factory=LoopSettings)
