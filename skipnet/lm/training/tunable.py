"""The model as training holds it: layers stacked, and the trained arrays known by name."""

from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from skipnet.lm.model.decoder import Decoder, Layer
from skipnet.lm.model.teacher_forcing import stacked
from skipnet.lm.training.packing import Packed
from skipnet.lm.training.settings import TrainSettings
from skipnet.settings import Precision, Tuning
from skipnet.transformer.architecture import Architecture
from skipnet.transformer.layers.block import States
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.layers.linear import Linear
from skipnet.transformer.loading import checkpoint
from skipnet.transformer.precision import linear_in
from skipnet.transformer.sharding import model_mesh, module_shardings
from skipnet.transformer.tuning import (
    Tuned,
    arrays_named,
    holding,
    trainable_linear,
    trained_weight,
)

Group = Literal["backbone", "adapters", "gates"]

_GROUPS = {
    "backbone": r"block\.(qkv|out|up|down)\.(up|down|weight|bias)",
    "adapters": r"controller\.(up|down)",
    "gates": r"controller\.gate(_bias)?",
}


class Tunable(NamedTuple):
    embeddings: EmbeddingsAndHead
    layers: Layer

    @classmethod
    def of(cls, decoder: Decoder) -> "Tunable":
        return cls(decoder.embeddings, stacked(decoder.layers))

    @property
    def depth(self) -> int:
        return self.embeddings.architecture.layers

    def layer(self, index: ArrayLike) -> Layer:
        return jax.tree.map(lambda stack: stack[index], self.layers)

    def predictions(self, states: States, batch: Packed) -> Float[Array, "rows answers vocabulary"]:
        """Log-probabilities, from those of the last layer's states that predict an answer."""
        predicting = jnp.take_along_axis(states, batch.predictors[..., None], axis=1)
        return jax.nn.log_softmax(self.embeddings.logits(predicting))

    def arrays(self, *groups: Group) -> Tuned:
        """Each has a leading axis of layers."""
        return arrays_named("|".join(_GROUPS[group] for group in groups), self.layers)

    def holding(self, tuned: Tuned) -> "Tunable":
        return self._replace(layers=holding(self.layers, tuned))

    def with_weights(self, weights: Tuned, make_linear: checkpoint.MakeLinear) -> "Tunable":
        """With the weights that `repaired_weights` gave. Every other array is shared."""
        architecture, downs = self.embeddings.architecture, []
        for index in range(self.depth):
            name = f"blocks.{index}.down"
            down = jax.tree.map(itemgetter(index), self.layers.block.down)
            if name in weights:
                bias = down(jnp.zeros(architecture.mlp_width)) if architecture.mlp_bias else None
                low_rank = arrays_named("up|down", down)
                down = holding(make_linear(name, weights[name], bias), low_rank)
            downs.append(down)
        layers = jax.tree.map(lambda stack: stack, self.layers)
        layers.block.down = stacked(downs)
        return self._replace(layers=layers)

    def placed(self, mesh: Mesh) -> "Tunable":
        """Where an array lies is part of its type, and each new type would compile again."""
        return jax.device_put(self, module_shardings(mesh, self))


def training_mesh(architecture: Architecture, settings: TrainSettings) -> Mesh:
    """For the frozen weights. int8 keeps a transposed copy, so it takes as much as bfloat16."""
    each = 4 if settings.train_precision == "float32" else 2
    return model_mesh(architecture.parameters * (4.25 / 8 if settings.tuning == "qlora" else each))


def load_tunable(folder: Path, settings: TrainSettings, mesh: Mesh) -> Tunable:
    """The pretrained model in `folder`, with untrained adapters and controllers."""
    embeddings, blocks = checkpoint.load(folder, training_linear(settings), mesh)
    decoder = Decoder(embeddings, [Layer(block) for block in blocks])
    return Tunable.of(decoder.with_fresh_controllers(settings.bottleneck, settings.seed))


def training_linear(s: TrainSettings) -> checkpoint.MakeLinear:
    """Makes each linear layer in the form that these settings train."""
    tuning, precision = s.tuning, s.train_precision
    return partial(trainable_linear, tuning=tuning, precision=precision, rank=s.rank, seed=s.seed)


def tuned_linear(
    tuned: Tuned, tuning: Tuning, precision: Precision, name: str, weight: Array, bias: Array | None
) -> Linear:
    """For inference: one weight, with what training changed merged in."""
    if name.startswith("blocks."):
        _, index, role = name.split(".")
        module = f"block.{role}"
        own = {key: stack[int(index)] for key, stack in tuned.items() if key.startswith(module)}
        if name in tuned:
            weight = jax.device_put(tuned[name], weight.sharding)
        weight, bias = trained_weight(own, module, weight, bias, nf4=tuning == "qlora")
    return linear_in(precision, name, weight, bias)


def with_tuned_controllers(decoder: Decoder, tuned: Tuned, bottleneck: int) -> Decoder:
    """`decoder` with the controllers that `tuned` holds, if it holds any."""
    if not any(name.startswith("controller.") for name in tuned):
        return decoder

    def filled(index: int, layer: Layer) -> Layer:
        own = {name: x[index] for name, x in tuned.items() if name.startswith("controller.")}
        return holding(layer, own)

    fresh = decoder.with_fresh_controllers(bottleneck).layers
    return decoder._replace(layers=[filled(*pair) for pair in enumerate(fresh)])
