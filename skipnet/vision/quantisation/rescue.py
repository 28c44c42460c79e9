"""Finds the activations that one scale cannot hold, as is usual beside depthwise convolutions.

Such an output gets a scale for each channel, where the convolutions round it can absorb that.
Otherwise it stays in float.
"""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from runkit.cli.console import progress_bar
from skipnet.vision.card import Preprocessing
from skipnet.vision.data.images import Batch, Images
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import HEAD
from skipnet.vision.model.losses import fisher_noise
from skipnet.vision.model.network import ConvNet, Maps
from skipnet.vision.model.quantiser import QuantParams

MOST_HARM = 1e-3
"""That rounding one output may add to the divergence from the float model, in nats."""

type Choices = dict[str, list[QuantParams]]


def absorbable(network: ConvNet) -> set[str]:
    """The outputs whose channels can have scales of their own at little or no cost."""
    graph, arrays, found = network.graph, network.arrays, set()
    for node in graph.convolutions():
        if node.other or node.name == HEAD:
            continue
        depthwise = (1, len(arrays[node.name][1]))
        readers = graph.readers(node.name)
        if all(
            r.grouped and not r.other and arrays[r.name][0].shape[2:] == depthwise for r in readers
        ):
            found.add(node.name)
        found |= {node.sum} - {node.name}
    return found


def rescued(model: Model, choices: Choices, images: Images) -> dict[str, QuantParams]:
    """For each output, the first of its `choices` that does little harm. If none does, none."""
    network, batches = jax.device_put(model.network), model.padded_batches(images)
    found = [
        jax.device_get(_harms(model.card.preprocessing, network, choices, x, jax.random.key(index)))
        for index, x in enumerate(progress_bar(batches, desc="measuring rounding"))
    ]
    chosen = {}
    for name, options in choices.items():
        harmless = np.mean([harms[name] for harms in found], axis=0) <= MOST_HARM
        if harmless.any():
            chosen[name] = options[harmless.argmax()]
    return chosen | {HEAD: choices[HEAD][0]}


@partial(jax.jit, static_argnums=0)
def _harms(
    preprocessing: Preprocessing,
    network: ConvNet,
    choices: Choices,
    pixels: Batch,
    key: PRNGKeyArray,
) -> Mapping[str, Float[Array, " choices"]]:
    """To second order, so that one backward pass measures every choice."""

    def logits(gates: dict[str, Array]) -> Array:
        def hook(name: str, maps: Maps) -> Maps:
            exact = jax.lax.stop_gradient(maps)
            errors = (params.rounded(exact) - exact for params in choices[name])
            return maps + sum(gate * error for gate, error in zip(gates[name], errors, strict=True))

        return network(preprocessing.standardised(pixels), hook)

    closed = {name: jnp.zeros((len(each), len(pixels), 1, 1, 1)) for name, each in choices.items()}
    answers, pull_back = jax.vjp(logits, closed)
    (gradients,) = pull_back(fisher_noise(key, answers))
    return {name: jnp.square(x).mean((1, 2, 3, 4)) / 2 for name, x in gradients.items()}
