"""Fits each scale and zero point to the values that it must hold, by least squared error."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from skipnet.vision.card import Preprocessing
from skipnet.vision.data.images import Batch, Images
from skipnet.vision.model.checkpoint import Model
from skipnet.vision.model.graph import FEATURES, GATES, HEAD, IMAGE, STEM
from skipnet.vision.model.network import ConvNet, Maps
from skipnet.vision.model.operators import RESPONSIVE
from skipnet.vision.model.quantiser import Quantisation, QuantParams
from skipnet.vision.quantisation.rescue import Choices, absorbable, rescued

SAMPLED_VALUES = 1024
"""Of each output, for each image."""
BINS = 2048
RANGE_SHARES = np.geomspace(1, 0.02, 80)
WEIGHT_SHARES = np.linspace(1, 0.3, 11, dtype=np.float32)
ALWAYS_8_BITS = frozenset((IMAGE, STEM, f"{STEM}.sum", FEATURES, HEAD))
"""Small, and the most sensitive."""
HEADROOM, FINEST_SCALE = 1.5, 1 / 64
"""For a channel's own scale: other images can excite it more than the calibration images did."""
LARGEST_BIAS = 2**23
"""In integer units: exact in float32, and far from overflowing an accumulator."""


class Statistics(NamedTuple):
    """One output's values. A plain sample would miss the rare large ones, which matter most."""

    sample: np.ndarray
    sampled_share: np.ndarray
    extremes: np.ndarray
    """Of each channel of each image."""
    mean: np.ndarray
    square: np.ndarray
    """Each channel's mean square."""


def observe(model: Model, images: Images) -> dict[str, Statistics]:
    """Of the float network. Each field has a leading axis of batches."""
    run = partial(_observe, model.card.preprocessing, jax.device_put(model.network))
    found = [jax.device_get(run(batch)) for batch in model.padded_batches(images)]
    return jax.tree.map(lambda *parts: np.stack(parts), *found)


def calibrate(
    model: Model, images: Images, bits: Mapping[str, int], activation_bits: int
) -> Quantisation:
    """`bits` names the convolutions whose weights have under 8."""
    graph, arrays, held_out = model.network.graph, model.network.arrays, None
    if activation_bits == 8 and any(node.grouped for node in graph):
        # On the images that a range came from, it would never clip.
        parts = np.split(np.arange(len(images)), [len(images) // 4])
        held_out, images = map(images.take, parts)
    observed = observe(model, images)
    choices = _choices(model.network, observed, activation_bits)
    if held_out:
        activations = rescued(model, choices, held_out)
    else:
        activations = {name: options[0] for name, options in choices.items()}
    weights, means = {}, {}
    for node in graph:
        ends, source = map(activations.get, (node.sum, node.name)), activations.get(node.source)
        if not all(end and np.ndim(end.scale) == 0 for end in ends):
            activations.pop(node.gate, None)  # Between floats, rounding it would save nothing.
        if node.op == "max_pool" and node.activation is None:
            # A maximum picks one of its integers, so it needs no scale of its own.
            activations.pop(node.name, None)
            activations |= {node.name: source} if source else {}
        if node.op == "conv":
            weight, bias = map(np.asarray, arrays[node.name])
            floor = np.abs(bias) / (source.scale * LARGEST_BIAS) if source else 0
            weights[node.name] = weight_params(weight, bits.get(node.name, 8), floor)
            means[node.name] = observed[node.source].mean.mean(0)
    return Quantisation(weights, activations, means)


def _choices(network: ConvNet, observed: dict[str, Statistics], bits: int) -> Choices:
    """The ways to round each output, the fastest and usual one first."""
    # Nothing is lost by clipping what an activation would flatten.
    limits = {node.sum: RESPONSIVE[node.activation] for node in network.graph}
    choices, by_channel = {}, absorbable(network)
    for name, seen in observed.items():
        ends = limits.get(name, RESPONSIVE[None])
        seen = seen._replace(sample=seen.sample.clip(*ends), extremes=seen.extremes.clip(*ends))
        fitted = activation_params(seen, 8 if name in ALWAYS_8_BITS else bits)
        choices[name] = [fitted, QuantParams.over(*_range_of(seen), 8)]
        choices[name] += [per_channel(seen, ends)] if name in by_channel else []
    # Clipping a logit could tie the two that matter.
    low, high = _range_of(observed[HEAD])
    choices[HEAD] = [QuantParams.over(low, high + (high - low) / 8, 8)]
    gated = (node for node in network.graph if node.activation in GATES)
    return choices | {node.gate: [QuantParams.over(0, 1, 8)] for node in gated}


def weight_params(weight: np.ndarray, bits: int, floor: np.ndarray | float = 0) -> QuantParams:
    """`floor` keeps a nearly dead filter's scale large enough for its bias."""
    matrix = weight.reshape(-1, weight.shape[-1])
    widest = np.abs(matrix).max(0) / QuantParams.signed(np.ones(()), bits).high
    shares = WEIGHT_SHARES[: 1 if bits == 8 else None]
    scales = np.maximum(shares[:, None] * widest, np.maximum(floor, 1e-12))
    rounded = (QuantParams.signed(scale, bits).rounded(matrix) for scale in scales)
    errors = [np.square(x - matrix).sum(0) for x in rounded]
    return QuantParams.signed(scales[np.argmin(errors, axis=0), np.arange(len(widest))], bits)


def activation_params(seen: Statistics, bits: int) -> QuantParams:
    """Moves each end of the range in turn, which also fits the zero point."""
    low, high = _range_of(seen)
    counts, edges = np.histogram(seen.sample, BINS, (low, high))
    counts = counts / seen.sampled_share[0] + np.histogram(seen.extremes, edges)[0]
    # Zero is always exact, and so are the many zeros that a ReLU leaves.
    counts[0] *= low < 0
    centres = (edges[1:] + edges[:-1]) / 2

    def error(ends: tuple[float, float]) -> float:
        return counts @ np.square(QuantParams.over(*ends, bits).rounded(centres) - centres)

    best = low, high
    for _ in range(2 if low < 0 else 1):
        best = min(((best[0], end) for end in high * RANGE_SHARES), key=error)
        best = min(((end, best[1]) for end in np.unique(low * RANGE_SHARES)), key=error)
    return QuantParams.over(*best, bits)


def per_channel(seen: Statistics, limits: tuple[float, float]) -> QuantParams:
    """A scale for each channel, and the shared zero point that makes them finest."""
    extremes = np.clip(HEADROOM * seen.extremes.reshape(-1, seen.extremes.shape[-1]), *limits)
    low, high = extremes.min(0, initial=0), extremes.max(0, initial=1e-6)

    def scales(zero: int) -> np.ndarray:
        needed = np.maximum(-low / max(zero, 1), high / (255 - zero))
        return np.maximum(needed, needed.max() * FINEST_SCALE)

    zero = min(range(8, 248, 8), key=lambda zero: np.log(scales(zero)).sum()) if low.any() else 0
    return QuantParams(*map(np.float32, (scales(zero), zero, 0, 255)))


def _range_of(seen: Statistics) -> tuple[float, float]:
    return min(seen.extremes.min(), 0), max(seen.extremes.max(), 1e-6)


@partial(jax.jit, static_argnums=0)
def _observe(
    preprocessing: Preprocessing, network: ConvNet, pixels: Batch
) -> dict[str, Statistics]:
    found, count = {}, SAMPLED_VALUES * len(pixels)

    def note(name: str, maps: Maps) -> Maps:
        sample = maps.ravel()[np.random.default_rng(0).integers(maps.size, size=count)]
        extremes = jnp.stack([maps.min((1, 2)), maps.max((1, 2))])
        moments = maps.mean((0, 1, 2)), jnp.square(maps).mean((0, 1, 2))
        found[name] = Statistics(sample, sample.size / maps.size, extremes, *moments)  # type: ignore[arg-type]
        return maps

    network(preprocessing.standardised(pixels), note)
    return found
