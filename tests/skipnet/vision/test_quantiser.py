"""Properties of the scale and zero point, for any range and any width."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from skipnet.vision.model.quantiser import QuantParams
from skipnet.vision.quantisation.calibration import weight_params

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
bits, seeds = st.integers(2, 8), st.integers(0, 2**16)
lows, highs = st.just(0.0) | st.floats(-1e4, -1e-4), st.floats(1e-4, 1e4)
SLACK = 1e-3
"""Of a step, for float32's own rounding."""


@seeded
@given(lows, highs, bits, seeds)
def test_a_value_in_range_comes_back_within_half_a_step_and_zero_exactly(low, high, bits, seed):
    params, step = QuantParams.over(low, high, bits), (high - low) / (2**bits - 1)
    x = np.float32([low, high, *np.random.default_rng(seed).uniform(low, high, 64)])
    assert np.abs(params.dequantise(params.quantise(x)) - x).max() <= (0.5 + SLACK) * step
    assert params.rounded(np.float32(0)) == 0
    assert params.bits == bits


@seeded
@given(lows, highs, bits, seeds)
def test_any_value_takes_the_nearest_level_in_order(low, high, bits, seed):
    params = QuantParams.over(low, high, bits)
    x = np.sort(np.float32(np.random.default_rng(seed).normal(0, high - low, 64)))
    integers = params.quantise(x)
    assert set(integers.tolist()) <= set(range(2**bits)) and (np.diff(integers) >= 0).all()
    # The oracle tries every level, in float64.
    levels = float(params.scale) * (np.arange(2**bits) - int(params.zero))
    distances = np.abs(x[:, None] - levels)
    chosen = distances[np.arange(len(x)), integers.astype(int)]
    assert (chosen <= distances.min(1) + SLACK * params.scale).all()


@seeded
@given(st.lists(st.just(0.0) | highs, min_size=3, max_size=3), bits, seeds)
def test_each_filter_is_rounded_no_worse_than_by_its_largest_weight(sizes, bits, seed):
    weight = np.float32(np.random.default_rng(seed).laplace(size=(3, 3, 4, 3)) * sizes)
    params, largest = weight_params(weight, bits), min(2 ** (bits - 1) - 1, 64)
    integers = params.quantise(weight)
    assert params.zero == 0 and -min(largest + 1, 64) <= integers.min() <= integers.max() <= largest
    step = np.maximum(np.abs(weight).max((0, 1, 2)) / largest, 1e-12)
    ours, plain = (
        np.square(rounded - weight).sum((0, 1, 2))
        for rounded in (params.dequantise(integers), np.rint(weight / step) * step)
    )
    assert (ours <= 1.001 * plain).all()
