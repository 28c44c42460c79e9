"""What surrounds the blocks: the embeddings before them and the output head after."""

from flax import nnx
from jaxtyping import Array, Float, Int

from skipnet.transformer.architecture import Architecture
from skipnet.transformer.layers.block import Norm, States, Weights
from skipnet.transformer.layers.linear import Linear


class EmbeddingsAndHead(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.architecture = a = architecture
        table = a.vocabulary, a.embedding_width
        learned, projected = a.positions == "learned", a.embedding_width != a.width
        self.embedding = weights.linear("embedding", *table)
        self.positions = (
            nnx.Param(weights.array("positions.weight", a.window, a.width)) if learned else None
        )
        self.embedding_norm = Norm(a, weights, "embedding_norm") if a.embedding_norm else None
        self.widen = weights.linear("widen", a.width, a.embedding_width) if projected else None
        self.norm = Norm(a, weights, "norm") if a.final_norm else None
        self.narrow = weights.linear("narrow", a.embedding_width, a.width) if projected else None
        self.head = None if a.tied_head else weights.linear("head", *table)

    @property
    def output(self) -> Linear:
        """The head, which may be tied to the embedding."""
        return self.head or self.embedding

    def embed(
        self, tokens: Int[Array, "rows tokens"], positions: Int[Array, "rows tokens"]
    ) -> States:
        x = self.embedding.rows(tokens)
        if self.widen is not None:
            x = self.widen(x)
        if self.positions is not None:
            x += self.positions[...][positions]
        return x if self.embedding_norm is None else self.embedding_norm(x)

    def features(self, x: Float[Array, "... width"]) -> Float[Array, "... embedding_width"]:
        """The head's input."""
        if self.norm is not None:
            x = self.norm(x)
        return x if self.narrow is None else self.narrow(x)

    def logits(self, x: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        return self.output(self.features(x))
