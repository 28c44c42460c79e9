import json
from dataclasses import replace

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from runkit.errors import UserError
from skipnet.vision.api import Classifier, Model, in_jax, load_model, to_onnx
from skipnet.vision.model.channels import channel_groups
from skipnet.vision.model.network import ConvNet
from skipnet.vision.pruning.importance import by_fisher, by_magnitude
from skipnet.vision.pruning.planning import plan_pruning, pruned
from skipnet.vision.pruning.reconstruction import reconstructed
from skipnet.vision.quantisation import rescue
from skipnet.vision.quantisation.calibration import calibrate
from tests.skipnet.vision.families import CLASSES, FAMILIES, export, randomised
from tests.skipnet.vision.small import SIZE, random_images

IMAGES = random_images(2)


def in_onnx_runtime(file, images=IMAGES):
    session = onnxruntime.InferenceSession(file)
    name = session.get_inputs()[0].name
    return np.concatenate(
        [session.run(None, {name: x.transpose(2, 0, 1)[None]})[0] for x in images]
    )


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.ptp(expected))


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    return lambda family: export(FAMILIES[family](), folder / f"{family}.onnx")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_as_in_onnx_runtime_and_prunes_as_masking_does(family, file_of, tmp_path):
    model = load_model(file := file_of(family), "imagenet")
    network, groups = model.network, channel_groups(model.network)
    plan = plan_pruning(model, by_magnitude(network), "macs", 0.7 * model.macs)
    Model(pruned(network, plan), model.card).save(tmp_path / "pruned")
    smaller = Model.load(tmp_path / "pruned")
    assert 0.3 < smaller.macs / model.macs <= 0.7

    # Without the channels that the plan removes, a dense convolution's inputs count for nothing.
    arrays, blocks = network.arrays, network.graph.droppable_blocks()
    for node in filter(lambda node: node.dense, network.graph):
        weight, bias = arrays[node.name]
        read = np.isin(np.arange(weight.shape[2]), groups.kept_of(node.source, plan.kept))
        runs = node.name not in plan.dropped_blocks
        arrays[node.name] = weight * read[:, None] * runs, bias * runs
    masked = ConvNet(network.graph, arrays)
    whole, expected = map(jax.jit(ConvNet.__call__), (network, masked), [IMAGES] * 2)
    assert_close(whole, in_onnx_runtime(file))
    assert_close(in_onnx_runtime(to_onnx(smaller)), expected)
    assert bool(blocks) == (family not in ("densenet", "vgg", "se-resnext"))
    assert "copy" not in {node.op for node in network.graph}


def test_the_newer_exporter_and_its_data_file(tmp_path):
    file = export(FAMILIES["efficientnet"](), tmp_path / "model.onnx", dynamo=True)
    assert_close(in_onnx_runtime(to_onnx(load_model(file, "unit"))), in_onnx_runtime(file))
    file.with_suffix(".onnx.data").unlink()
    with pytest.raises(UserError, match=r"keep any \.data file beside it"):
        load_model(file, "unit")


def test_channels_last_pixels_and_a_final_softmax(tmp_path):
    class FromKeras(nn.Sequential):
        def forward(self, x):
            return super().forward(x.permute(0, 3, 1, 2) / 127.5 - 1).softmax(1)

    oracle = FromKeras(nn.Conv2d(3, 8, 4, 2), nn.GELU(), nn.Conv2d(8, CLASSES, 1), nn.ReLU())
    oracle.extend([nn.MaxPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    model = load_model(export(oracle, tmp_path / "model.onnx", (1, SIZE, SIZE, 3)), "bytes")
    pixels = np.random.default_rng(0).integers(256, size=IMAGES.shape, dtype=np.uint8)
    found = jax.nn.softmax(model.network(model.card.preprocessing.standardised(pixels)))
    assert_close(found, oracle(torch.tensor(pixels)).detach().numpy())


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.ELU(), "Elu at node /1/Elu is not supported"),
        (nn.Conv2d(8, 8, 3, dilation=2), "Conv at node /1/Conv is dilated"),
        (nn.Conv2d(8, 8, (1, 3)), "is not square"),
        (nn.PixelUnshuffle(2), "Reshape at node .* moves values"),
        (nn.AvgPool2d(3, 1, 1), "counts its padding|Pad at node"),
    ],
)
def test_an_operator_that_cannot_run_is_named(layer, message, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(UserError, match=message):
        load_model(export(model, tmp_path / "model.onnx"), "imagenet")


def test_files_that_are_not_float_classifiers(resnet, colour_images, file_of, tmp_path):
    quantised = replace(resnet, quantisation=calibrate(resnet, colour_images, {}, 8))
    files = {
        "model.pth": (b"\x80\x02", r"is a pickle.*torch\.onnx\.export"),
        "empty.onnx": (b"", "has 0 inputs"),
        "cut.ONNX": (file_of("vgg").read_bytes()[:999], "cannot be read"),
        "int8.onnx": (to_onnx(quantised), "is quantised"),
        "silent.onnx": (file_of("vgg").read_bytes(), "give --preprocessing imagenet"),
    }
    for name, (contents, message) in files.items():
        (tmp_path / name).write_bytes(contents)
        with pytest.raises(UserError, match=message):
            load_model(tmp_path / name)


def test_preprocessing_comes_from_the_user_or_the_file(resnet, file_of, tmp_path):
    (own := tmp_path / "own.onnx").write_bytes(to_onnx(resnet))
    assert load_model(own).card == resnet.card
    (stated := tmp_path / "images.toml").write_text(f"size = {SIZE}\nresize = 50\nstretch = true")
    assert load_model(file_of("vgg"), str(stated)).card.preprocessing.resize == 50
    stated.write_text("size = 64")
    with pytest.raises(UserError, match="takes images of 32 by 32, not squares of 64"):
        load_model(file_of("vgg"), str(stated))


@pytest.mark.parametrize("name", ["mobilenetv2_035", "mobilenetv3_small_050", "efficientnet_b0"])
def test_timms_checkpoints_load_by_their_architecture(name, tmp_path):
    oracle = randomised(timm.create_model(name, num_classes=CLASSES))
    save_file(oracle.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": name, "pretrained_cfg": oracle.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = oracle(torch.tensor(IMAGES).permute(0, 3, 1, 2)).detach().numpy()
    assert_close(in_onnx_runtime(to_onnx(load_model(tmp_path).at(SIZE))), expected)


def test_ranking_and_reconstruction_follow_concatenations(file_of, colour_images):
    model = load_model(file_of("densenet"), "imagenet")
    plan = plan_pruning(model, by_fisher(model, colour_images, 0), "macs", 0.7 * model.macs)
    networks = (
        model.network,
        pruned(model.network, plan),
        reconstructed(model, plan, colour_images, ()),
    )
    exact, plain, refitted = (
        Classifier.of_onnx(to_onnx(Model(n, model.card))).logits(colour_images.sources)
        for n in networks
    )
    assert np.square(refitted - exact).mean() < np.square(plain - exact).mean() / 10


@pytest.mark.parametrize("family", ["efficientnet", "mobilenet v3"])
def test_uneven_channels_are_rescued_and_every_engine_agrees(
    family, file_of, colour_images, monkeypatch
):
    model = load_model(file_of(family), "imagenet")
    arrays, (expand, depthwise) = model.network.arrays, model.network.graph[1:3]
    gains = np.where(np.arange(len(arrays[expand.name][1])) < 2, 40, 1).astype("f")
    arrays[expand.name] = tuple(x * gains for x in arrays[expand.name])
    arrays[depthwise.name] = arrays[depthwise.name][0] / gains, arrays[depthwise.name][1]
    model = replace(model, network=ConvNet(model.network.graph, arrays))
    exact = Classifier.of_onnx(to_onnx(model)).logits(colour_images.sources)

    def quantised(most_harm):
        monkeypatch.setattr(rescue, "MOST_HARM", most_harm)
        result = replace(model, quantisation=calibrate(model, colour_images, {}, 8))
        onnx.checker.check_model(onnx.load_from_string(file := to_onnx(result)), full_check=True)
        return result, Classifier.of_onnx(file).logits(colour_images.sources)

    (_, plain), (rescued, found) = quantised(np.inf), quantised(1e-5)
    assert np.square(found - exact).mean() < np.square(plain - exact).mean() / 2
    activations = rescued.quantisation.activations
    assert any(np.ndim(params.scale) for params in activations.values())
    for name in ("stem", "stem.gate", depthwise.sum, depthwise.gate):  # These now stay in float.
        activations.pop(name, None)
    found = Classifier.of_onnx(to_onnx(rescued)).logits(colour_images.sources)
    step = activations["head"].scale
    assert np.abs(found - in_jax(rescued).logits(colour_images.sources)).mean() < 0.25 * step
    assert np.abs(found - rescued.logits(colour_images)).mean() < 1.5 * step
