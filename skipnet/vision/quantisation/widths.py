"""A bit width for each layer, from how much its rounding changes the model's answers."""

import jax
import numpy as np

from runkit.cli.console import progress_bar
from skipnet.vision.data.images import Images
from skipnet.vision.model.checkpoint import Model, logits_of
from skipnet.vision.model.losses import distillation_loss
from skipnet.vision.model.network import ConvNet
from skipnet.vision.model.quantiser import rounded_network
from skipnet.vision.quantisation.calibration import ALWAYS_8_BITS, calibrate

SENSITIVITY_IMAGES = 24


def uniform_widths(model: Model, bits: int) -> dict[str, int]:
    """`bits` for every convolution that may have under 8."""
    return {name: bits for name in model.network.arrays if name not in ALWAYS_8_BITS}


def mixed_widths(model: Model, images: Images, bits: int, mean_bits: float) -> dict[str, int]:
    """Layers go from 8 to `bits`, the least sensitive for its size first, until the mean is met."""
    saliencies, arrays = sensitivities(model, images, bits), model.network.arrays
    sizes = {name: weight.size for name, (weight, _) in arrays.items()}
    excess, widths = (8 - mean_bits) * sum(sizes.values()), {}
    for name in sorted(saliencies, key=lambda name: saliencies[name] / sizes[name]):
        if excess > 0:
            widths[name] = bits
            excess -= (8 - bits) * sizes[name]
    return widths


def sensitivities(model: Model, images: Images, bits: int) -> dict[str, float]:
    """The divergence from the float model when one layer's weights alone are rounded."""
    images, preprocessing = images.sample(SENSITIVITY_IMAGES, 0), model.card.preprocessing
    widths, arrays = uniform_widths(model, bits), jax.device_put(model.network.arrays)
    quantisation, pixels = calibrate(model, images, widths, 8), list(model.padded_batches(images))

    def logits(changed: dict) -> np.ndarray:
        network = ConvNet(model.network.graph, arrays | changed)
        return np.concatenate([logits_of(preprocessing, network, None, x) for x in pixels])

    exact, rounded = logits({}), rounded_network(model.network, quantisation).arrays
    return {
        name: float(distillation_loss(exact, logits({name: rounded[name]})))
        for name in progress_bar(widths, desc="measuring sensitivity")
    }
