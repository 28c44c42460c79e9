"""Rounds a filter's taps in turn, so that their errors cancel on the smooth maps that it sees.

This is GPTQ's update, with an assumed correlation between neighbouring
places in place of a measured Hessian. It needs no images.
"""

import numpy as np
from jaxtyping import Float

from skipnet.vision.model.graph import IMAGE
from skipnet.vision.model.network import ConvNet
from skipnet.vision.model.quantiser import Quantisation, QuantParams

PIXEL_CORRELATION, MAP_CORRELATION = 0.9, 0.6
"""Between neighbours in an image, and in a layer's output."""

type Weight = Float[np.ndarray, "side side inputs outputs"]


def with_compensated_rounding(network: ConvNet, quantisation: Quantisation) -> ConvNet:
    """Its 8-bit filters are rounded. Narrower ones are left for training to round."""
    arrays = network.arrays
    for node in network.graph.convolutions():
        (weight, bias), params = map(np.asarray, arrays[node.name]), quantisation.weights[node.name]
        if len(weight) > 1 and params.bits == 8:
            correlation = PIXEL_CORRELATION if node.source == IMAGE else MAP_CORRELATION
            rounded = compensated(weight, params, correlation)
            arrays[node.name] = rounded, quantisation.corrected(node, bias, rounded - weight)
    return ConvNet(network.graph, arrays)


def compensated(weight: Weight, params: QuantParams, correlation: float) -> Weight:
    """The taps that are still to be rounded take up each tap's error."""
    places = np.arange(len(weight))
    along = correlation ** np.abs(places[:, None] - places)
    factor = np.linalg.cholesky(np.linalg.inv(np.kron(along, along)))
    shares = (factor / factor.diagonal()).T.astype(np.float32)
    taps = weight.reshape(len(shares), -1, weight.shape[-1]).copy()
    for index, row in enumerate(shares):
        rounded = params.rounded(taps[index])
        taps[index + 1 :] -= row[index + 1 :, None, None] * (taps[index] - rounded)
        taps[index] = rounded
    return taps.reshape(weight.shape)
