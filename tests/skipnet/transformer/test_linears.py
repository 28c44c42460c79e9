import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from skipnet.transformer.layers.int8 import Int8Linear, Int8Table, hadamard, quantise
from skipnet.transformer.layers.linear import FloatLinear, product
from skipnet.transformer.layers.lora import NF4_LEVELS, LoraLinear, Nf4Linear, merged

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
WEIGHTS = arrays(np.float32, (3, 128), elements=st.floats(-(2**20), 2**20, width=32))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("rows", [1, 2, 64, 65])
def test_the_product_is_exact_on_either_path(rows):
    x, weight = ((40 * normal(n, 96)).astype(np.int8) for n in (rows, 50))
    expected = x.astype(int) @ weight.astype(int).T
    np.testing.assert_array_equal(product(x, weight, np.int32), expected)


def test_the_rotation_is_hadamards():
    block = scipy.linalg.hadamard(32) / np.sqrt(32)
    np.testing.assert_allclose(
        hadamard(np.eye(64)), scipy.linalg.block_diag(block, block), atol=1e-6
    )


def test_int8_keeps_the_small_channels_beside_an_outlier():
    x, weight = normal(20, 128), normal(40, 128)
    x[:, 3], weight[:, 3] = 30, 0
    unit = 30 / 127
    unrotated = relative_error((x / unit).round() * unit @ weight.T, x @ weight.T)
    assert relative_error(Int8Linear(weight, None)(x), x @ weight.T) < unrotated / 2


def test_an_int8_head_survives_a_huge_input_on_a_constant_column():
    x, table = normal(20, 64), normal(300, 64)
    x[:, 3], table[:, 3] = 500, 2 + 0.001 * table[:, 3]
    expected, head = x @ table.T, Int8Table(table)
    assert np.abs(head(x) - expected).mean() < 0.2
    assert np.abs(Int8Linear(table, None)(x) - expected).mean() > 1
    assert relative_error(head.rows(np.arange(5)), table[:5]) < 0.01


@seeded
@given(WEIGHTS)
def test_int8_is_within_half_a_step_and_each_row_uses_the_whole_range(weight):
    integers, scales = map(np.asarray, quantise(weight))
    rotated = np.asarray(hadamard(weight))
    assert (abs(integers * scales[:, None] - rotated) <= 0.501 * scales[:, None]).all()
    assert (abs(integers.astype(int)).max(1) == 127)[abs(rotated).max(1) > 1e-20].all()
    error = np.asarray(Int8Linear(weight, None).rows(slice(None)), float) - weight
    assert (np.linalg.norm(error, axis=1) <= 0.501 * scales * np.sqrt(128)).all()


def test_nf4_has_the_published_levels():
    # Appendix E of Dettmers et al. 2023.
    np.testing.assert_allclose(
        NF4_LEVELS[[0, 1, 7, 8, 14]], [-1, -0.6961928, 0, 0.0795803, 0.7229568], atol=1e-6
    )


@seeded
@given(WEIGHTS)
def test_nf4_rounds_to_the_nearest_level_of_its_block(weight):
    layer = Nf4Linear(weight, None)
    scales = np.asarray(layer.scales[...], np.float32)
    np.testing.assert_allclose(scales, abs(weight).reshape(3, 2, 64).max(-1), 2**-8, 2e-30)
    scales = np.repeat(scales, 64, axis=1)
    nearest = abs(scales[..., None] * NF4_LEVELS - weight[..., None]).min(-1)
    assert (abs(layer.rows(slice(None)) - weight) <= nearest + 1e-6 * scales).all()
    assert layer.codes[...].nbytes == weight.size / 2


@pytest.mark.parametrize("kind", [FloatLinear, Nf4Linear])
def test_lora_starts_as_its_base_and_merges_exactly(kind):
    x, bias = normal(5, 64), normal(24)
    base = kind(normal(24, 64), bias)
    adapted = LoraLinear(base, 4, jax.random.key(0))
    np.testing.assert_array_equal(adapted(x), base(x))
    adapted.up[...] = normal(24, 4)
    weight = merged(base, adapted.down[...], adapted.up[...])
    np.testing.assert_allclose(x @ weight.T + bias, adapted(x), atol=1e-4)
    assert relative_error(adapted(x), base(x)) > 0.1
