from dataclasses import replace
from functools import partial

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from skipnet.vision.api import Classifier, Model, in_jax, to_onnx
from skipnet.vision.model.network import ConvNet
from skipnet.vision.model.quantiser import QuantParams
from skipnet.vision.quantisation.calibration import (
    Statistics,
    activation_params,
    calibrate,
    weight_params,
)
from skipnet.vision.quantisation.integer import integer_convs, integer_logits
from skipnet.vision.quantisation.rounding import with_compensated_rounding
from skipnet.vision.quantisation.widths import mixed_widths, sensitivities, uniform_widths
from tests.skipnet.vision.small import random_images


def quantised(model, images, bits=8, activation_bits=8):
    return replace(
        model, quantisation=calibrate(model, images, uniform_widths(model, bits), activation_bits)
    )


def test_rounding_and_its_gradient_match_torch():
    x = torch.linspace(-3, 3, 1001, requires_grad=True)
    expected = torch.fake_quantize_per_tensor_affine(x, 0.25, 5, 0, 15)
    expected.sum().backward()
    values, gradients = jax.vmap(jax.value_and_grad(QuantParams(0.25, 5, 0, 15).fake_quantise))(
        x.detach().numpy()
    )
    np.testing.assert_allclose(values, expected.detach(), atol=1e-6)
    # torch lets the gradient through for half a step beyond each end.
    assert (gradients != x.grad.numpy()).mean() < 0.25 / 6 + 0.005


@pytest.mark.parametrize("bits", range(2, 9))
def test_fitted_scales_are_near_the_best_for_a_normal_distribution(bits):
    # Max (1960) and its continuations: the least squared error of a uniform quantiser.
    best = {2: 0.1188, 3: 0.03744, 4: 0.01154, 5: 0.003495, 6: 0.00104, 7: 0.000304, 8: 0.0000877}
    x = np.random.default_rng(0).normal(size=(1, 1, 20_000, 2)).astype(np.float32)
    seen = Statistics(x + 1, np.ones(1), np.array([x.min(), x.max()]) + 1, None, None)
    # 8-bit weights use half of their integers.
    for params, values, used in (
        (activation_params(seen, bits), x + 1, bits),
        (weight_params(x, bits), x, min(bits, 7)),
    ):
        assert params.bits == bits
        # Ours must also hold an exact zero.
        assert np.square(params.fake_quantise(values) - values).mean() < 1.55 * best[used]


@pytest.mark.parametrize(("bits", "activation_bits"), [(8, 8), (4, 6), (2, 3)])
def test_onnx_runtime_jax_and_the_simulation_agree(
    resnet, colour_images, bits, activation_bits, tmp_path
):
    quantised(resnet, colour_images, bits, activation_bits).save(tmp_path / "model")
    model, sources = Model.load(tmp_path / "model"), colour_images.sources
    onnx.checker.check_model(onnx.load_from_string(file := to_onnx(model)), full_check=True)
    exported, step = (
        Classifier.of_onnx(file).logits(sources),
        model.quantisation.activations["head"].scale,
    )
    assert np.abs(exported - in_jax(model).logits(sources)).mean() < 0.25 * step
    assert np.abs(exported - model.logits(colour_images)).mean() < 1.5 * step

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(file, options)
    ops = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert ops.count("QLinearConv") == len(model.network.arrays)
    assert ops.count("DequantizeLinear") == 1


@pytest.mark.parametrize("kind", ["8 bits", "7 bits", "an earlier release's"])
def test_the_file_cannot_saturate_under_default_options(resnet, colour_images, kind):
    model = quantised(resnet, colour_images, 7 if kind == "7 bits" else 8)
    if kind == "an earlier release's":
        quantisers = model.quantisation.weights
        for name, params in quantisers.items():
            quantisers[name] = QuantParams(
                params.scale * params.high / 127, *np.float32([0, -127, 127])
            )
    file = to_onnx(model)
    # What holds on any CPU: a pair of products with bytes fits in 16 bits, or no weight is signed.
    weights = map(onnx.numpy_helper.to_array, onnx.load_from_string(file).graph.initializer)
    signed = [np.abs(np.int32(x)).max() for x in weights if x.ndim == 4 and x.dtype == np.int8]
    assert 2 * 255 * max(signed, default=0) < 2**15
    assert len(signed) == (0 if kind == "an earlier release's" else len(model.network.arrays))

    images = 3 * random_images(16).transpose(0, 3, 1, 2)
    found = onnxruntime.InferenceSession(file).run(None, {"image": images})[0]
    step = model.quantisation.activations["head"].scale
    assert np.abs(found - in_jax(model).run(images)).mean() < 0.25 * step


def test_compensated_rounding_lowers_the_error_of_the_weights(resnet, colour_images):
    quantisation, exact = (
        quantised(resnet, colour_images).quantisation,
        resnet.logits(colour_images),
    )

    def error(network):
        rounded = Model(network, resnet.card, quantisation).dequantised()
        return np.square(rounded.logits(colour_images) - exact).mean()

    assert error(with_compensated_rounding(resnet.network, quantisation)) < 0.8 * error(
        resnet.network
    )


def test_8_bits_are_close_to_float_even_with_a_dead_filter_and_4_bits_are_half_the_size(
    resnet, colour_images
):
    arrays = resnet.network.arrays
    weight, bias = arrays["stage1.0.conv2"]
    arrays["stage1.0.conv2"] = (
        weight * np.where(np.arange(32) < 8, np.float32(1e-12), 1),
        np.abs(bias),
    )
    model = Model(ConvNet(resnet.network.graph, arrays), resnet.card)
    eight, four = (to_onnx(quantised(model, colour_images, bits)) for bits in (8, 4))
    exact = model.logits(colour_images)
    assert (
        np.abs(Classifier.of_onnx(eight).logits(colour_images.sources) - exact).mean()
        < 0.02 * exact.std()
    )
    narrowed = sum(arrays[name][0].size for name in uniform_widths(model, 4))
    assert len(eight) - len(four) == pytest.approx(narrowed / 2, rel=0.03)


def test_mixed_widths_keep_the_sensitive_layers_wide(resnet, colour_images):
    saliencies, widths = (
        sensitivities(resnet, colour_images, 3),
        mixed_widths(resnet, colour_images, 3, 6),
    )
    sizes = {name: weight.size for name, (weight, _) in resnet.network.arrays.items()}
    assert (
        5 < np.average([widths.get(name, 8) for name in sizes], weights=list(sizes.values())) <= 6
    )
    rates = {name: saliency / sizes[name] for name, saliency in saliencies.items()}
    assert (
        0
        < max(rates[name] for name in widths)
        <= min(rates[name] for name in rates.keys() - widths)
    )


def test_integer_inference_lowers_for_accelerators(resnet, colour_images, monkeypatch):
    network, quantisation = resnet.network, quantised(resnet, colour_images).quantisation
    monkeypatch.setenv("RUNKIT_BACKEND", "accelerator")
    forward = jax.jit(partial(integer_logits.__wrapped__, network.graph))
    export = jax.export.export(forward, platforms=["tpu", "cuda"])
    lowered = export(
        integer_convs(network, quantisation), quantisation.activations, random_images()
    )
    products = [line for line in lowered.mlir_module().splitlines() if "dot_general %" in line]
    assert len(products) >= len(network.arrays) and all("xi8>) -> " in line for line in products)
    assert "stablehlo.convolution" not in lowered.mlir_module()
