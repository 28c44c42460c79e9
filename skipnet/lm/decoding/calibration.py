"""How well a decoder predicts a text, and which layers it can best do without."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from runkit.cli.console import progress_bar
from skipnet.lm.decoding.engine import Engine
from skipnet.transformer.policies import FixedLayers, Policy

HEAD_TOKENS = 256
"""The head runs on this many tokens at a time, since its output is a vocabulary wide."""
CALIBRATION_TOKENS = 512


def perplexity(engine: Engine, tokens: Sequence[int], context: int, policy: Policy) -> float:
    """Over windows of `context` tokens. Each token but the first is predicted once."""
    total = 0.0
    for start in progress_bar(range(0, len(tokens) - 1, context), desc="perplexity"):
        window = tokens[start : start + context + 1]
        for first, predicted in predictions_of(engine, window[:-1], policy):
            targets = window[first + 1 : first + 1 + HEAD_TOKENS]
            total -= float(np.asarray(predicted)[range(len(targets)), targets].sum())
    return math.exp(total / (len(tokens) - 1))


def least_useful_layers(harm: Callable[[list[int]], float], layers: int, count: int) -> list[int]:
    """Drop, one by one, the layer that adds least to `harm`. Returns them in that order.

    Ranking the layers once would drop neighbours that stand in for each other. A layer's harm
    mostly grows as others go, so only the leading candidate is measured again.
    """
    dropped: list[int] = []
    # (added harm, layer, how many layers were dropped when that was measured)
    candidates, total = [(-math.inf, layer, -1) for layer in range(1, layers - 1)], 0.0
    with progress_bar(desc="choosing layers", total=count) as bar:
        while len(dropped) < count:
            added, layer, measured_at = heapq.heappop(candidates)
            if measured_at == len(dropped):
                dropped.append(layer)
                total += added
                bar.update()
            else:
                heapq.heappush(candidates, (harm([*dropped, layer]) - total, layer, len(dropped)))
    return dropped


def divergence_on_text(engine: Engine, tokens: Sequence[int]) -> Callable[[list[int]], float]:
    """How far dropping some layers moves the predictions from the whole model's."""

    def predictions(layers: Sequence[int]) -> Array:
        parts = predictions_of(engine, tokens, FixedLayers(tuple(layers)))
        return jnp.concatenate([part for _, part in parts])[: len(tokens)]

    whole = predictions(())
    return lambda dropped: float(divergence(whole, predictions(dropped)).mean())


@jax.jit
def divergence(first: Array, second: Array) -> Array:
    """KL(first, second), of log-probabilities along the last axis."""
    return (jnp.exp(first) * (first - second)).sum(-1)


def predictions_of(
    engine: Engine, tokens: Sequence[int], policy: Policy
) -> Iterator[tuple[int, Float[Array, "tokens vocabulary"]]]:
    states = engine.teacher_forced(tokens, policy)
    for first in range(0, len(tokens), HEAD_TOKENS):
        yield first, engine.log_probabilities(states[first : first + HEAD_TOKENS])
