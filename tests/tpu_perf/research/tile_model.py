"""A user's own module, for tile batches."""

import jax.numpy as jnp
from flax import nnx


class TileModel(nnx.Module):
    def __init__(self, activation=nnx.relu):
        rngs, self.activation = nnx.Rngs(0), activation
        self.hidden, self.output = nnx.Linear(24, 16, rngs=rngs), nnx.Linear(16, 1, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, batch):
        hidden = self.activation(self.hidden(jnp.log1p(batch.globals["tiles"])))
        return self.output(self.dropout(hidden))[..., 0]
