"""How well a decoder predicts a text, and which layers it can best do without."""

import heapq
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from runkit.console import progress_bar
from skipnet.lm.engine import Engine
from skipnet.lm.policies import FixedLayers, Policy
from skipnet.lm.prompts import Prompt, batch_of

HEAD_TOKENS = 256
"""The head runs on this many tokens at a time, since its output is a vocabulary wide."""
CALIBRATION_TOKENS = 512


def perplexity(engine: Engine, tokens: Sequence[int], context: int, policy: Policy) -> float:
    """Over windows of `context` tokens. Each token but the first is predicted once."""
    total = 0.0
    for start in progress_bar(range(0, len(tokens) - 1, context), desc="perplexity"):
        window = tokens[start : start + context + 1]
        for first, predicted in _predictions(engine, window[:-1], policy):
            targets = window[first + 1 : first + 1 + HEAD_TOKENS]
            total -= float(np.asarray(predicted)[range(len(targets)), targets].sum())
    return math.exp(total / (len(tokens) - 1))


def least_useful_layers(engine: Engine, tokens: Sequence[int], count: int) -> tuple[int, ...]:
    """Drop, one by one, the layer whose loss moves the predictions least from the whole model's.

    Ranking the layers once would drop neighbours that stand in for each other. A layer's harm
    mostly grows as others go, so only the leading candidate is measured again.
    """

    def predictions(layers: Sequence[int]) -> Array:
        parts = _predictions(engine, tokens, FixedLayers(tuple(layers)))
        return jnp.concatenate([part for _, part in parts])[: len(tokens)]

    whole, harm = predictions(()), 0.0
    dropped: list[int] = []
    # (added harm, layer, how many layers were dropped when that was measured)
    candidates = [(-math.inf, layer, -1) for layer in range(1, engine.architecture.layers - 1)]
    with progress_bar(desc="choosing layers", total=count) as bar:
        while len(dropped) < count:
            added, layer, measured_at = heapq.heappop(candidates)
            if measured_at == len(dropped):
                dropped.append(layer)
                harm += added
                bar.update()
            else:
                added = float(_divergence(whole, predictions([*dropped, layer]))) - harm
                heapq.heappush(candidates, (added, layer, len(dropped)))
    return tuple(sorted(dropped))


def _predictions(
    engine: Engine, tokens: Sequence[int], policy: Policy
) -> Iterator[tuple[int, Float[Array, "tokens vocabulary"]]]:
    states = engine.read(batch_of([Prompt((), tuple(tokens))]), policy).states[0]
    for first in range(0, len(tokens), HEAD_TOKENS):
        yield first, engine.log_probabilities(states[first : first + HEAD_TOKENS])


@jax.jit
def _divergence(whole: Array, other: Array) -> Array:
    return (jnp.exp(whole) * (whole - other)).sum(-1).mean()
