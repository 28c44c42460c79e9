"""A pretrained transformer with a controller beside each block.

A layer computes `x + adapter(x) + run * (block(x) - x)`. A token that skips it shows later
tokens its key and value from the layer below. Three passes apply that rule: teacher forcing
for training and perplexity, `prefill` for prompts and `step` for generated tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from skipnet.lm.model.controller import Controller
from skipnet.transformer.architecture import Architecture
from skipnet.transformer.layers.attention import KeysValues, Placement
from skipnet.transformer.layers.block import Block, States
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.layers.linear import Linear


class Layer(NamedTuple):
    block: Block
    controller: Controller | None = None

    def skip_logit(self, x: Float[Array, "... width"]) -> Float[Array, "..."]:
        return jnp.zeros(x.shape[:-1]) if self.controller is None else self.controller.skip_logit(x)

    def skips(self, x: Float[Array, "... width"], threshold: Array) -> Bool[Array, "..."]:
        return jax.nn.sigmoid(self.skip_logit(x)) > threshold

    def __call__(
        self,
        x: States,
        below: KeysValues,
        placement: Placement,
        skips: Bool[Array, "rows tokens"],
    ) -> tuple[States, KeysValues]:
        """The next states, and the tokens' keys and values. `skips` marks those that pass by.

        The block runs if any token needs it, and otherwise its weights are not read.
        """

        def run() -> tuple[States, KeysValues]:
            y, own = self.block(x, placement, stand_in=(skips.astype(x.dtype), below))
            return jnp.where(skips[..., None], x, y), own

        y, own = jax.lax.cond(skips.all(), lambda: (x, below), run)
        return self.adapted(x, y), own

    def adapted(self, before: States, after: States) -> States:
        return after if self.controller is None else after + self.controller.adapt(before)


class Shortlist(NamedTuple):
    """The part of the output head that a task needs."""

    tokens: Int[Array, " choices"]
    head: Linear


class Decoder(NamedTuple):
    embeddings: EmbeddingsAndHead
    layers: list[Layer]
    shortlist: Shortlist | None = None

    @property
    def architecture(self) -> Architecture:
        return self.embeddings.architecture

    @property
    def head(self) -> Linear:
        return self.embeddings.output if self.shortlist is None else self.shortlist.head

    def logits(self, x: Float[Array, "rows width"]) -> Float[Array, "rows choices"]:
        return self.head(self.embeddings.features(x))

    def of_choices(self, values: Shaped[Array, "... vocabulary"]) -> Shaped[Array, "... choices"]:
        return values if self.shortlist is None else values[..., self.shortlist.tokens]

    def token_of(self, choices: Int[Array, "..."]) -> Int[Array, "..."]:
        """From indices into `logits` to token ids."""
        return choices if self.shortlist is None else self.shortlist.tokens[choices]

    def with_fresh_controllers(self, bottleneck: int, seed: int = 0) -> "Decoder":
        """A decoder with untrained controllers, which change nothing."""
        keys = jax.random.split(jax.random.key(seed), len(self.layers))
        layers = [
            Layer(layer.block, Controller(self.architecture.width, bottleneck, key))
            for layer, key in zip(self.layers, keys, strict=True)
        ]
        return self._replace(layers=layers)


def zero_keys_values(architecture: Architecture, rows: int, tokens: int) -> KeysValues:
    """Stands for the layer below the first, which always runs and so never shows it."""
    zeros = jnp.zeros((rows, architecture.kv_heads, tokens, architecture.head_width))
    return KeysValues(zeros, zeros)
