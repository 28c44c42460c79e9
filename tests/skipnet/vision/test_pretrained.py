import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file

from runkit.errors import UserError
from skipnet.vision.api import Classifier, evaluate, load_model, to_onnx
from skipnet.vision.card import wordnet_ids
from skipnet.vision.data.images import batches
from skipnet.vision.data.reading import read_images
from skipnet.vision.model.network import ConvNet
from tests.skipnet.vision.small import random_images, save_resnet


def torch_logits(model, images):
    with torch.no_grad():
        return model(torch.from_numpy(images).permute(0, 3, 1, 2)).logits.numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"layer_type": "basic", "hidden_sizes": [16, 24]},
        {"downsample_in_bottleneck": True, "downsample_in_first_stage": True},
    ],
)
def test_logits_match_transformers(settings, tmp_path):
    oracle, images = save_resnet(tmp_path, **settings), random_images(size=37)
    logits = jax.jit(ConvNet.__call__)(load_model(tmp_path).network, images)
    np.testing.assert_allclose(logits, torch_logits(oracle, images), atol=1e-4)


def test_resnet_50_matches_transformers_from_file_to_logits(imagenet):
    name, files = "microsoft/resnet-50", read_images(imagenet).sources[::200]
    model, oracle = (
        load_model(name),
        transformers.ResNetForImageClassification.from_pretrained(name),
    )
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(name)
    theirs = processor([Image.open(file).convert("RGB") for file in files], return_tensors="np")
    images, preprocessing = theirs.pixel_values.transpose(0, 2, 3, 1), model.card.preprocessing
    ours = preprocessing.standardised(next(batches(files, preprocessing, 8)))
    np.testing.assert_allclose(ours, images, atol=1e-5)
    expected = torch_logits(oracle, images)
    np.testing.assert_allclose(jax.jit(ConvNet.__call__)(model.network, ours), expected, atol=1e-3)
    np.testing.assert_allclose(
        Classifier.of_onnx(to_onnx(model)).logits(files), expected, atol=1e-3
    )
    assert (model.macs, oracle.num_parameters() - model.network.parameters()) == (
        4_089_184_256,
        26_560,
    )


def test_timms_resnet_18_knows_imagenet_though_classes_are_missing(imagenet):
    assert wordnet_ids() == tuple(
        line[:9] for line in (imagenet / "synsets.txt").read_text().splitlines()
    )
    model = load_model("timm/resnet18.a1_in1k")
    assert model.card.preprocessing.resize == 235
    assert evaluate(model, read_images(imagenet).sample(48, 0))["top1"] > 60


def test_other_models_are_refused_by_name(resnet_folder, tmp_path):
    shutil.copytree(resnet_folder, tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | {"squeeze.weight": np.zeros(1)}, weights)
    with pytest.raises(UserError, match=r"such as squeeze\.weight"):
        load_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    with pytest.raises(UserError, match="is a vit"):
        load_model(tmp_path)
