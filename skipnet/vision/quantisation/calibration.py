"""Fits each grid to what it must hold, by least squared error."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from skipnet.vision.card import Preprocessing
from skipnet.vision.data.images import Batch, Images
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import FEATURES, HEAD, IMAGE, convolutions
from skipnet.vision.model.grids import Quantisation, QuantParams
from skipnet.vision.model.resnet import Maps, ResNet

SAMPLED_VALUES = 8192
"""Of each output in each batch."""
BINS = 2048
RANGE_SHARES = np.geomspace(1, 0.02, 80)
WEIGHT_SHARES = np.linspace(1, 0.3, 11, dtype=np.float32)
ALWAYS_8_BITS = frozenset((IMAGE, "stem", "pool", FEATURES, HEAD))
"""Small, and the most sensitive."""
LARGEST_BIAS = 2**23
"""In integer units: exact in float32, and far from overflowing an accumulator."""


class Observed(NamedTuple):
    """One output's values. A plain sample would miss the rare large ones, which matter most."""

    sample: np.ndarray
    sampled_share: np.ndarray
    extremes: np.ndarray
    """Of each channel of each image."""
    mean: np.ndarray
    square: np.ndarray
    """Each channel's mean square."""


def observe(model: Model, images: Images) -> dict[str, Observed]:
    """Of the float network. Each field has a leading axis of batches."""
    run = partial(_observe, model.card.preprocessing, jax.device_put(model.network))
    found = [jax.device_get(run(batch)) for batch in model.whole_batches(images)]
    return jax.tree.map(lambda *parts: np.stack(parts), *found)


def calibrate(
    model: Model, images: Images, bits: Mapping[str, int], activation_bits: int
) -> Quantisation:
    """`bits` names the convolutions whose weights have under 8."""
    observed, arrays = observe(model, images), model.network.arrays
    activations = {
        name: activation_grid(seen, 8 if name in ALWAYS_8_BITS else activation_bits)
        for name, seen in observed.items()
    }
    # A maximum picks one of its integers, so it needs no grid of its own.
    activations["pool"] = activations["stem"]
    # Clipping a logit could tie the two that matter.
    activations[HEAD] = _grid_over(*_with_margin(observed[HEAD].extremes), 8)
    weights, means = {}, {}
    for node in convolutions(model.network.graph):
        weight, bias = map(np.asarray, arrays[node.name])
        floor = np.abs(bias) / (activations[node.source].scale * LARGEST_BIAS)
        weights[node.name] = weight_grid(weight, bits.get(node.name, 8), floor)
        means[node.name] = observed[node.source].mean.mean(0)
    return Quantisation(weights, activations, means)


def weight_grid(weight: np.ndarray, bits: int, floor: np.ndarray | float = 0) -> QuantParams:
    """`floor` keeps a nearly dead filter's scale large enough for its bias."""
    matrix = weight.reshape(-1, weight.shape[-1])
    widest = np.abs(matrix).max(0) / QuantParams.signed(np.ones(()), bits).high
    shares = WEIGHT_SHARES[: 1 if bits == 8 else None]
    scales = np.maximum(shares[:, None] * widest, np.maximum(floor, 1e-12))
    grids = (QuantParams.signed(scale, bits) for scale in scales)
    errors = [np.square(grid.values(grid.integers(matrix)) - matrix).sum(0) for grid in grids]
    return QuantParams.signed(scales[np.argmin(errors, axis=0), np.arange(len(widest))], bits)


def activation_grid(seen: Observed, bits: int) -> QuantParams:
    """Moves each end of the range in turn, which also fits the zero point."""
    low, high = min(seen.extremes.min(), 0), max(seen.extremes.max(), 1e-6)
    counts, edges = np.histogram(seen.sample, BINS, (low, high))
    counts = counts / seen.sampled_share[0] + np.histogram(seen.extremes, edges)[0]
    # Zero is always on the grid, and so are the many zeros that a ReLU leaves.
    counts[0] *= low < 0
    centres = (edges[1:] + edges[:-1]) / 2

    def error(ends: tuple[float, float]) -> float:
        grid = _grid_over(*ends, bits)
        return counts @ np.square(grid.values(grid.integers(centres)) - centres)

    best = low, high
    for _ in range(2 if low < 0 else 1):
        best = min(((best[0], end) for end in high * RANGE_SHARES), key=error)
        best = min(((end, best[1]) for end in np.unique(low * RANGE_SHARES)), key=error)
    return _grid_over(*best, bits)


def _grid_over(low: float, high: float, bits: int) -> QuantParams:
    steps = 2**bits - 1
    scale = (high - low) / steps
    return QuantParams(*map(np.float32, (scale, round(-low / scale), 0, steps)))


def _with_margin(extremes: np.ndarray) -> tuple[float, float]:
    low, high = min(extremes.min(), 0), max(extremes.max(), 1e-6)
    return low, high + (high - low) / 8


@partial(jax.jit, static_argnums=0)
def _observe(preprocessing: Preprocessing, network: ResNet, pixels: Batch) -> dict[str, Observed]:
    found = {}

    def note(name: str, maps: Maps) -> Maps:
        sample = maps.ravel()[np.random.default_rng(0).integers(maps.size, size=SAMPLED_VALUES)]
        extremes = jnp.stack([maps.min((1, 2)), maps.max((1, 2))])
        moments = maps.mean((0, 1, 2)), jnp.square(maps).mean((0, 1, 2))
        found[name] = Observed(sample, sample.size / maps.size, extremes, *moments)  # type: ignore[arg-type]
        return maps

    network(preprocessing.standardised(pixels), note)
    return found
