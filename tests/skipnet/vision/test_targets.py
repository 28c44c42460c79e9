import shutil
from dataclasses import replace

import onnxruntime
import pytest
from torch import nn

from runkit.errors import UserError
from skipnet.vision.api import CompressedRun, CompressSettings, compress, evaluate
from skipnet.vision.compression import targets
from skipnet.vision.data.reading import read_dataset
from skipnet.vision.inference import latency
from skipnet.vision.inference.classifier import BATCH_SIZE
from skipnet.vision.model.graph import BASIS
from skipnet.vision.quantisation.calibration import calibrate
from tests.skipnet.vision.families import FAMILIES, export

QUICK = {"importance": "magnitude", "prune_step": 1, "calibration_images": 32}


@pytest.fixture(scope="module")
def photos(colours, tmp_path_factory):
    """The same images with no class folders."""
    folder = tmp_path_factory.mktemp("photos")
    for split in ("train", "val"):
        (folder / split).mkdir()
        for file in (colours / split).glob("*/*.png"):
            shutil.copy(file, folder / split / f"{file.parent.name}{file.name}")
    return folder


def test_unlabelled_folders(photos, resnet):
    train, val = read_dataset(photos)
    assert (len(train), len(val), train.classes) == (120, 24, ())
    assert len(read_dataset(photos / "val").train) == 24
    with pytest.raises(UserError, match="has no class"):
        evaluate(resnet, photos)
    with pytest.raises(UserError, match="no class folders, which --new-head needs"):
        compress(CompressSettings(new_head=True), photos, photos / "run")


def test_an_onnx_file_and_unlabelled_photos_give_a_file_of_the_size_asked_for(photos, tmp_path):
    file = export(FAMILIES["vgg"](), tmp_path / "vgg.onnx")
    settings = CompressSettings(model=str(file), preprocessing="imagenet", megabytes=0.05, **QUICK)
    result = compress(settings, photos, tmp_path / "run")
    assert 0.025 < (tmp_path / "run/model.onnx").stat().st_size / 1e6 <= 0.05
    assert result["pruned"] > 0.3 and result["agreement"] > 80 and "top1" not in result
    assert onnxruntime.InferenceSession(result["onnx"]).get_outputs()[0].shape == ["batch", 7]
    with pytest.raises(UserError, match="cannot take images of 48 pixels"):
        compress(
            CompressSettings(**vars(settings) | {"image_size": 48}), photos, tmp_path / "other"
        )


def test_a_head_over_a_flattened_map_is_replaced(colours, tmp_path):
    body = nn.Conv2d(3, 16, 3, 2), nn.Hardswish(), nn.MaxPool2d(4), nn.Flatten()
    file = export(nn.Sequential(*body, nn.Linear(16 * 9, 2)), tmp_path / "own.onnx")
    settings = CompressSettings(model=str(file), preprocessing="unit", prune=0, finetune_epochs=0)
    result = compress(settings, colours, tmp_path / "run")
    assert not result["head"]["kept"] and result["top1"] > 90


@pytest.fixture
def simulated_speed(monkeypatch):
    """The speed is the inverse of the MACs, so that no test depends on a clock."""

    def reached(self, model):
        return self.steps.baseline.macs / model.macs / self.steps.settings.speed_up

    monkeypatch.setattr(targets.Target, "reached", reached)


@pytest.mark.parametrize(("losses", "size"), [((3, 2, 1), 16), ((2, 1, 3), 24), ((1, 2, 3), 32)])
def test_a_speed_up_takes_the_size_that_loses_least(
    resnet_folder, photos, tmp_path, monkeypatch, simulated_speed, losses, size
):
    by_size = dict(zip((32, 24, 16), losses, strict=True))
    monkeypatch.setattr(
        targets.Target, "_loss", lambda _, trial: by_size[trial.dense.card.preprocessing.size]
    )
    settings = CompressSettings(
        model=str(resnet_folder), speed_up=3, bits=32, reconstruct=False, recover_epochs=0, **QUICK
    )
    result = compress(settings, photos, tmp_path)
    assert CompressedRun.open(tmp_path).model().card.preprocessing.size == size
    assert 3 <= result["given"]["macs"] / result["macs"] < 4.5


def test_a_speed_up_is_judged_on_real_losses_or_refused(
    resnet_folder, colours, tmp_path, simulated_speed, capsys
):
    fixed = {"model": str(resnet_folder), "bits": 32, "finetune_epochs": 0, "recover_epochs": 0}
    result = compress(CompressSettings(speed_up=2, **fixed, **QUICK), colours, tmp_path / "a")
    assert result["top1"] > 90 and result["dense"]["macs"] >= 2 * result["macs"]
    assert "pruned: a loss of" in capsys.readouterr().err
    with pytest.raises(UserError, match="even the smallest model misses"):
        compress(CompressSettings(speed_up=999, **fixed, **QUICK), colours, tmp_path / "b")


def test_the_profiler_finds_the_kernels_of_every_quantised_layer(
    resnet, colour_images, monkeypatch
):
    def simulated(file, size, profile=latency._profile):
        return [
            event | {"dur": 999 * ("Conv" in str(event["args"].get("op_name")))}
            for event in profile(file, size)
        ]

    monkeypatch.setattr(latency, "_profile", simulated)
    model = replace(resnet, quantisation=calibrate(resnet, colour_images.sample(8, 0), {}, 8))
    for own in (model, resnet):
        prices = latency.seconds_per_mac(own)
        seconds = [prices[name] * macs * BATCH_SIZE for name, macs in own.layer_macs.items()]
        assert seconds == pytest.approx([1e-3] * len(seconds))


def test_a_size_is_met_with_split_layers(resnet_folder, photos, tmp_path):
    settings = CompressSettings(
        model=str(resnet_folder), megabytes=0.085, low_rank=0.5, crop=1, recover_epochs=0, **QUICK
    )
    result, model = compress(settings, photos, tmp_path), CompressedRun.open(tmp_path).model()
    assert result["megabytes"] <= 0.085 and result["agreement"] > 80
    assert any(name.endswith(BASIS) for name in model.network.arrays)
    assert model.card.preprocessing.resize == model.card.preprocessing.size


def test_a_model_that_int8_slows_down_stays_in_float(resnet_folder, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(targets.Target, "reached", lambda self, _: 0.5 if self.like else 1)
    compress(CompressSettings(model=str(resnet_folder), speed_up=1, **QUICK), photos, tmp_path)
    assert CompressedRun.open(tmp_path).model().quantisation is None
