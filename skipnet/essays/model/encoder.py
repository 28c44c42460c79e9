"""DistilBERT over packed rows, along any choice of its layers."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from runkit import backend
from runkit.cli.console import progress_bar
from runkit.prefetch import prefetch
from skipnet.essays.model.windows import Packed, Rows
from skipnet.settings import Precision
from skipnet.transformer.flat import Flat
from skipnet.transformer.layers.attention import Placement
from skipnet.transformer.layers.block import Block, States
from skipnet.transformer.layers.dropout import Dropout, no_dropout
from skipnet.transformer.layers.embeddings import EmbeddingsAndHead
from skipnet.transformer.layers.linear import FloatLinear, Linear
from skipnet.transformer.loading import checkpoint
from skipnet.transformer.precision import linear_in
from skipnet.transformer.tuning import Tuned, holding, trained_weight

type Route = tuple[int, ...]
"""The layers that run."""
Pooling = Literal["mean", "first"]


class Encoder(NamedTuple):
    ends: EmbeddingsAndHead
    blocks: list[Block]

    @classmethod
    def load(cls, folder: Path, make_linear: checkpoint.MakeLinear, mesh: Mesh) -> "Encoder":
        """Every device gets the whole model, which is small, and its share of the rows."""

        def linear(name: str, weight: Array, bias: Array | None) -> Linear:
            # The embedding is only looked up, so a lower precision would save no time.
            if name == "embedding":
                return FloatLinear(weight, bias)
            return make_linear(name, weight, bias)

        loaded = checkpoint.load(folder, linear, Mesh(mesh.devices[:1], mesh.axis_names), False)
        return jax.device_put(cls(*loaded), NamedSharding(mesh, PartitionSpec()))

    @classmethod
    def trained(cls, folder: Path, tuned: Tuned, precision: Precision, mesh: Mesh) -> "Encoder":
        """The pretrained model with the tuned weights merged in, ready to score."""

        def linear(name: str, weight: Array, bias: Array | None) -> Linear:
            return linear_in(precision, name, *trained_weight(tuned, name, weight, bias))

        others = {key: x for key, x in tuned.items() if key.startswith("ends.") or "norm" in key}
        return holding(cls.load(folder, linear, mesh), others)

    def states(
        self, rows: Rows, routes: Sequence[Route], drop: Dropout = no_dropout
    ) -> list[States]:
        """The token states after each route. Routes that start alike share that work."""
        placement = Placement.at(self.ends.architecture, rows.positions, rows.segments)

        @functools.cache
        def after(route: Route) -> States:
            if not route:
                return drop(self.ends.embed(rows.tokens, rows.positions))
            return self.blocks[route[-1]](after(route[:-1]), placement, drop=drop)[0]

        return [after(route) for route in routes]


def pooled(states: States, rows: Rows, pooling: Pooling) -> Float[Array, "rows slots width"]:
    """Each window's mean state, or its first."""
    members = rows.members
    if pooling == "first":
        members &= rows.positions[:, None] == 0
    weights = members / jnp.maximum(members.sum(-1, keepdims=True), 1)
    return jnp.matmul(weights, states, precision="highest")


def encode(
    encoder: Encoder, packed: Packed, routes: Sequence[Route], pooling: Pooling, mesh: Mesh
) -> Float[np.ndarray, "routes essays width"]:
    """Each essay's vector: the mean of its windows', weighted by their lengths."""
    flat, width = Flat.of(encoder), encoder.ends.architecture.width
    vectors = np.zeros((packed.essays.max() + 1, len(routes), width), np.float32)
    run = partial(window_vectors, flat, routes=tuple(routes), pooling=pooling)
    for rows, found in in_batches(run, (packed.rows,), mesh):
        used = np.nonzero(shares := packed.shares[rows])
        np.add.at(vectors, packed.essays[rows][used], found[used] * shares[used][:, None, None])
    return vectors.swapaxes(0, 1)


def in_batches(run: Callable, inputs: tuple, mesh: Mesh) -> Iterator[tuple[slice, Any]]:
    """Calls `run` on batches of one shape, cut from `inputs`, which start with packed `Rows`.
    Yields which rows a batch held, and their results on the host."""
    count, window = inputs[0].tokens.shape
    size = mesh.size * max(1, backend.current().encoding_tokens // window)
    split = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))

    def queued(start: int) -> Any:
        rows = np.arange(start, start + size) % count
        return run(*jax.device_put(jax.tree.map(lambda x: x[rows], inputs), split))

    starts = range(0, count, size)
    batches = zip(starts, prefetch(queued, starts, ahead=2), strict=True)
    for start, found in progress_bar(batches, desc="reading essays", total=len(starts)):
        real = operator.itemgetter(slice(count - start))
        yield slice(start, start + size), jax.tree.map(real, jax.device_get(found))


@partial(jax.jit, static_argnums=(2, 3))
def window_vectors(
    flat: Flat[Encoder], rows: Rows, routes: tuple[Route, ...], pooling: Pooling
) -> Float[Array, "rows slots routes width"]:
    return jnp.stack([pooled(x, rows, pooling) for x in flat.tree.states(rows, routes)], axis=2)
