import io
import shutil
import struct
import subprocess
import sys
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from runkit.errors import UserError
from skipnet.vision.card import Card, Preprocessing
from skipnet.vision.compression.judging import hold_out
from skipnet.vision.data.digests import digests_of
from skipnet.vision.data.reading import read_dataset, read_images
from skipnet.vision.data.transforms import centre_crop, open_image, random_crop
from tests.helpers import ROOT
from tests.skipnet.vision.small import save_colours

GREYS = np.kron([[0, 80, 160], [240, 120, 40]], np.ones((8, 8))).astype(np.uint8)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREYS)).save(path, exif=exif, quality=100)


def on_clear_black(path):
    Image.fromarray(np.dstack([0 * GREYS] * 3 + [255 - GREYS])).save(path)


def with_a_tag_of_the_wrong_type(path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x0128, 2, 2, b"2")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(GREYS)).save(path, exif=exif, quality=100)


def write_png(path, size, depth, colour_type, rows):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    packer = zlib.compressobj(1)
    data = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    header = b"IHDR" + struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + data, b"IEND"])))


def write_deep(path, values):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = values.shape
    if path.suffix == ".png":
        rows = (row.astype(">u2").tobytes() for row in values)
        return write_png(path, (width, height), 16, {2: 4, 3: 2, 4: 6}[channels], rows)
    data, deflated = values.astype("<u2").tobytes(), "deflate" in path.name
    data = zlib.compress(data) if deflated else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 8}
    tags |= {277: channels, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)


SAVED = {
    "grey.PNG": lambda path: Image.fromarray(GREYS).save(path),
    "deep.png": lambda path: Image.fromarray(GREYS.astype(np.uint16) * 257).save(path),
    "palette.gif": lambda path: Image.fromarray(GREYS).save(path),
    "cmyk.JPEG": lambda path: Image.fromarray(GREYS).convert("CMYK").save(path, quality=100),
    "rotated.jpg": rotated,
    "alpha.png": on_clear_black,
    "wrong_tag.jpg": with_a_tag_of_the_wrong_type,
    "wrong_tag.png": with_a_tag_of_the_wrong_type,
    "broken_exif.png": lambda path: Image.fromarray(GREYS).save(path, exif=b"Exif\0\0II"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_picture(name, tmp_path):
    SAVED[name](tmp_path / name)
    np.testing.assert_allclose(
        np.int32(open_image(tmp_path / name, 32)), np.dstack([GREYS] * 3), atol=2
    )


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    "name",
    ["L.png", "L.tif", "L.pgm", "LA.png", "RGB.png", "RGBA.png", "RGB.tif", "RGB.deflate.tif"],
)
def test_a_16_bit_file_is_scaled_by_the_bits_that_it_uses(name, bits, tmp_path):
    mode, path = name.split(".")[0], tmp_path / name
    expected = np.dstack([GREYS, GREYS // 2, 255 - GREYS] if "RGB" in mode else [GREYS])
    values = (expected.astype(np.uint16) << bits - 8) + (1 << bits - 8) // 2
    if mode == "L":
        Image.fromarray(values[..., 0]).save(path)
    else:
        write_deep(path, np.dstack([values, *[np.full(GREYS.shape, 65535)] * ("A" in mode)]))
    for source in (path, Image.open(path)):
        assert (np.asarray(open_image(source, 32)) == expected).all()


def test_dark_bytes_that_were_widened_to_16_bits_stay_dark(tmp_path):
    Image.fromarray((GREYS // 20).astype(np.uint16) * 257).save(path := tmp_path / "a.png")
    assert (np.asarray(open_image(path, 32))[..., 0] == GREYS // 20).all()


def test_large_images_are_held_once_and_one_at_a_time(tmp_path):
    side, (red, clear) = 6000, (bytes([200, 0, 0, 255]), bytes(4))
    row = red * (side // 2) + (red + clear) * (side // 4)
    write_png(path := tmp_path / "a.png", (side, side), 8, 6, [row] * side)
    script = """
import re, sys
from pathlib import Path
from skipnet.vision.card import Preprocessing
from skipnet.vision.data.images import batches
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
before, (pixels, _) = peak(), batches([Path(sys.argv[1])] * 2, Preprocessing(), 1)
print(peak() - before, *pixels[0, 100, 20], *pixels[0, 100, 200])
"""
    printed = subprocess.check_output([sys.executable, "-c", script, path], cwd=ROOT)
    memory, *colours = map(int, printed.split())
    assert memory < 1.8 * 4 * side**2
    np.testing.assert_allclose(colours, [200, 0, 0, 227, 127, 127], atol=2)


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
        np.int32(centre_crop(pixels, preprocessing)).transpose(2, 0, 1), expected, atol=1
    )
    assert {
        random_crop(pixels, preprocessing, np.random.default_rng(seed)).shape for seed in range(20)
    } == {(32, 32, 3)}


def test_a_large_jpeg_is_decoded_small_to_nearly_the_same_crop(tmp_path):
    Image.fromarray(GREYS).resize((1500, 1000)).save(path := tmp_path / "large.jpg")
    assert open_image(path, 40).size == (188, 125)
    quick, exact = (
        centre_crop(x, Preprocessing(size=32, resize=40)) for x in (path, Image.open(path))
    )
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


CLASS_OF = {
    "a b": "ab",
    "A_B": "ab",
    "a-b": "ab",
    "\xe9": "e",
    "e\u0301": "e",
    "7": "7",
    "train": "t",
}
"""A folder's name, and which class it spells."""
IMAGE = st.tuples(
    st.sampled_from(list(CLASS_OF)),
    st.sampled_from(["", "x y", "x/y.png"]),
    st.sampled_from(["png", "PNG", "bmp", "Tif", "gif", "pgm"]),
)
STRAY = st.tuples(
    st.sampled_from(["", "empty", *CLASS_OF]),
    st.sampled_from([".DS_Store", "._0.png", "Thumbs.db", "a.txt", "__MACOSX/0.png", ".git/0.png"]),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.lists(IMAGE, min_size=1, max_size=8), st.lists(STRAY, max_size=4))
def test_class_folders_give_each_image_once_with_its_class(saved, strays):
    with tempfile.TemporaryDirectory() as root:
        for number, (name, inner, extension) in enumerate(saved):
            (folder := Path(root, "val", name, inner)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), number).save(folder / f"{number}.{extension}")
        for parts in strays:
            (path := Path(root, "val", *parts)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("not an image")
        images = read_images(root)
        numbers = [open_image(source, 32).getpixel((0, 0))[0] for source in images.sources]
    found = [CLASS_OF[images.classes[label]] for label in images.labels]
    expected = [CLASS_OF[name] for name, *_ in saved]
    assert sorted(zip(numbers, found, strict=True)) == list(enumerate(expected))
    assert len(images.classes) == len(set(expected))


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
    corners = [open_image(source, 32).getpixel((0, 0))[0] for source in train.sources]
    assert corners == (255 * train.labels).tolist()
