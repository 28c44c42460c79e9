import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tensorflow_datasets as tfds
import transformers
from PIL import Image

from runkit.errors import UserError
from skipnet.vision.card import Card, Preprocessing
from skipnet.vision.data.checking import digests_of
from skipnet.vision.data.pictures import augmented, centred, open_picture
from skipnet.vision.data.reading import read_dataset, read_images
from skipnet.vision.judging import hold_out
from tests.skipnet.vision.small import save_colours

GREYS = np.kron([[0, 80, 160], [240, 120, 40]], np.ones((8, 8))).astype(np.uint8)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREYS)).save(path, exif=exif, quality=100)


def on_clear_black(path):
    Image.fromarray(np.dstack([0 * GREYS] * 3 + [255 - GREYS])).save(path)


SAVED = {
    "grey.PNG": lambda path: Image.fromarray(GREYS).save(path),
    "deep.png": lambda path: Image.fromarray(GREYS.astype(np.uint16) * 257).save(path),
    "palette.gif": lambda path: Image.fromarray(GREYS).save(path),
    "cmyk.JPEG": lambda path: Image.fromarray(GREYS).convert("CMYK").save(path, quality=100),
    "rotated.jpg": rotated,
    "alpha.png": on_clear_black,
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_picture(name, tmp_path):
    SAVED[name](tmp_path / name)
    np.testing.assert_allclose(
        np.int32(open_picture(tmp_path / name, 32)), np.dstack([GREYS] * 3), atol=2
    )


@pytest.mark.parametrize("shape", [(50, 91), (333, 47), (20, 21)])
def test_the_centre_crop_is_that_of_transformers(shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    processor = transformers.ConvNextImageProcessorPil(
        size={"shortest_edge": 32}, crop_pct=0.8, resample=3, do_normalize=False, do_rescale=False
    )
    expected, preprocessing = (
        processor(Image.fromarray(pixels)).pixel_values[0],
        Preprocessing(size=32, resize=40),
    )
    np.testing.assert_allclose(
        np.int32(centred(pixels, preprocessing)).transpose(2, 0, 1), expected, atol=1
    )
    assert {
        augmented(pixels, preprocessing, np.random.default_rng(seed)).shape for seed in range(20)
    } == {(32, 32, 3)}


def test_a_large_jpeg_is_decoded_small_to_nearly_the_same_crop(tmp_path):
    Image.fromarray(GREYS).resize((1500, 1000)).save(path := tmp_path / "large.jpg")
    assert open_picture(path, 40).size == (188, 125)
    quick, exact = (centred(x, Preprocessing(size=32, resize=40)) for x in (path, Image.open(path)))
    np.testing.assert_allclose(np.int32(quick), exact, atol=8)


def test_stray_files_and_letter_case_change_nothing(tmp_path):
    save_colours(tmp_path / "Train", 2)
    save_colours(tmp_path / "Validation", 1)
    (tmp_path / "Validation/red").rename(tmp_path / "Validation/RED")
    for stray in (
        "Train/.DS_Store",
        "Train/red/._0.png",
        "Train/red/Thumbs.db",
        "Train/red/notes.txt",
    ):
        (tmp_path / stray).write_text("not an image")
    for folder in (".ipynb_checkpoints", "empty"):
        (tmp_path / "Train" / folder).mkdir()
    train, validation = read_dataset(tmp_path)
    assert (train.classes, train.labels.tolist()) == (("blue", "green", "red"), [0, 0, 1, 1, 2, 2])
    card = Card(preprocessing=Preprocessing(), classes=("red", "other", "green", "blue"))
    assert validation.labelled_for(card).labels.tolist() == [3, 2, 0]
    with pytest.raises(UserError, match="no class 'blue'"):
        validation.labelled_for(replace(card, classes=("red", "green")))


def test_what_cannot_be_read_is_named(tmp_path):
    save_colours(tmp_path, 1)
    (broken := tmp_path / "red/0.png").write_bytes((tmp_path / "red/0.png").read_bytes()[:200])
    with pytest.raises(UserError, match=r"red/0\.png: not a readable image"):
        digests_of(read_images(tmp_path))
    broken.rename(tmp_path / "loose.png")
    with pytest.raises(UserError, match=r"loose\.png: has no class"):
        read_images(tmp_path)
    with pytest.raises(UserError, match="not a folder"):
        read_images(tmp_path / "absent")
    save_colours(tmp_path / "split/train", 1)
    with pytest.raises(UserError, match="has no val split"):
        read_images(tmp_path / "split")


def test_copies_of_an_image_are_held_out_together(tmp_path):
    save_colours(tmp_path, 10)
    for path in list(tmp_path.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    images = read_images(tmp_path)
    rest, held = hold_out(images, digests_of(images), seed=0)
    assert (len(rest), np.bincount(held.labels).tolist()) == (48, [4, 4, 4])
    assert not set(digests_of(rest)) & set(digests_of(held))


class SimulatedGreys(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tfds.features.Image(shape=(16, 24, 1)),
            "kind": tfds.features.ClassLabel(names=["plain", "inverted"]),
        }
        return self.dataset_info_from_configs(
            features=tfds.features.FeaturesDict(features), supervised_keys=("picture", "kind")
        )

    def _split_generators(self, _):
        return {"train": self._generate_examples(), "test": self._generate_examples()}

    def _generate_examples(self):
        for kind, pixels in enumerate((GREYS, 255 - GREYS)):
            Image.fromarray(pixels).save(file := io.BytesIO(), "png")
            yield kind, {"picture": file.getvalue(), "kind": kind}


def test_a_tensorflow_datasets_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    train, validation = read_dataset("simulated_greys")
    assert (train.classes, len(validation)) == (("plain", "inverted"), 2)
    corners = [open_picture(source, 32).getpixel((0, 0))[0] for source in train.sources]
    assert corners == (255 * train.labels).tolist()
