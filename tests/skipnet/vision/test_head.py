"""Models that their users fine-tuned, and whose outputs have no names or other names."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runkit.errors import UserError
from skipnet.vision.api import CompressedRun, CompressSettings, Model, compress, evaluate
from skipnet.vision.commands.compress import describe
from skipnet.vision.compression.head import ridge
from skipnet.vision.data.images import Images
from skipnet.vision.inference.matching import match_outputs
from tests.skipnet.vision.small import COLOURS

pytestmark = pytest.mark.xdist_group("vision")
FLOAT = CompressSettings(prune=0, bits=32, finetune_epochs=0)


@pytest.fixture(scope="module")
def fine_tuned(resnet, resnet_folder, colour_images, tmp_path_factory):
    """Saves a checkpoint whose head gives blue, green and red at `outputs`."""
    network = resnet.network
    features = Model(network.rewired(network.graph[:-1]), resnet.card).logits(colour_images)

    def save(outputs, names=None):
        names = names or ["LABEL_0", "LABEL_1", "LABEL_2"]
        weight, bias, *_ = ridge(features, 5 * np.eye(len(names))[outputs][colour_images.labels])
        folder = shutil.copytree(resnet_folder, tmp_path_factory.mktemp("tuned") / "model")
        head = {"classifier.1.weight": weight.T.copy(), "classifier.1.bias": bias}
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"id2label": dict(enumerate(names))})
        )
        return str(folder)

    return save


@pytest.mark.parametrize(
    ("outputs", "names", "classes"),
    [
        ([0, 1, 2], None, ("blue", "green", "red")),
        ([2, 0, 1], None, ("green", "red", "blue")),
        ([1, 3, 0], ["rot", "blau", "gelb", "grün"], ("red", "blue", "gelb", "green")),
    ],
)
def test_a_head_that_fits_is_kept(fine_tuned, colours, outputs, names, classes, tmp_path):
    result = compress(
        replace(FLOAT, model=(folder := fine_tuned(outputs, names))), colours, tmp_path
    )
    model = CompressedRun.open(tmp_path).model()
    assert (model.card.classes, "head" in result["stages"]) == (classes, False)
    stored = load_file(f"{folder}/model.safetensors")["classifier.1.weight"]
    np.testing.assert_array_equal(model.network.arrays["head"][0][0, 0].T, np.float32(stored))
    assert result["given"]["top1"] == result["top1"] == 100


def test_evaluate_takes_outputs_with_no_names(fine_tuned, resnet_folder, colours):
    assert evaluate(fine_tuned([2, 0, 1]), colours)["top1"] == 100
    with pytest.raises(UserError, match="has no class 'blue'"):
        evaluate(resnet_folder, colours)


def test_a_head_that_does_not_fit_is_replaced_and_still_reported(fine_tuned, colours, tmp_path):
    result = compress(replace(FLOAT, model=fine_tuned([0, 0, 2])), colours, tmp_path)
    assert result["head"]["kept"] is False
    assert (result["given"]["top1"], result["dense"]["top1"]) == (pytest.approx(200 / 3), 100)
    assert [line.split("  ")[0] for line in describe(result).splitlines()[1:4]] == [
        "as given",
        "with a new head",
        "compressed",
    ]


def test_a_new_head_can_be_asked_for(fine_tuned, colours, tmp_path):
    settings = replace(FLOAT, model=fine_tuned([2, 1, 0], ["red", "green", "blue"]), new_head=True)
    assert compress(settings, colours, tmp_path)["given"]["top1"] == 100
    assert CompressedRun.open(tmp_path).model().card.classes == tuple(COLOURS)


def test_a_smaller_input_is_measured_against_the_model_as_given(fine_tuned, colours, tmp_path):
    folder = fine_tuned([0, 1, 2], list(COLOURS))
    result = compress(replace(FLOAT, model=folder, image_size=16), colours, tmp_path)
    assert result["dense"]["macs"] == evaluate(folder, colours)["macs"] > 3 * result["macs"]


def test_chance_is_not_taken_for_a_match(resnet):
    labels = np.repeat(np.arange(50), 2)
    images = Images("", [None] * 100, labels, tuple(f"c{n:02}" for n in range(50)))
    card = replace(resnet.card, classes=tuple(f"k{n}" for n in range(1000)))
    assert match_outputs(np.random.default_rng(0).normal(size=(100, 1000)), images, card) is None
