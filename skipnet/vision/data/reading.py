"""Datasets from class folders or from tensorflow-datasets."""

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runkit.cli.console import say
from runkit.errors import UserError
from runkit.storage.paths import local_path
from skipnet.vision.card import class_key
from skipnet.vision.data.images import Images
from skipnet.vision.data.transforms import IMAGE_FILE

MAX_IMAGES, MAX_CLASSES = 5_000_000, 5_000
_WHOLE = ""
"""The one split of a folder that holds only classes."""
_TRAIN, _VALIDATION = ("train", "training"), ("val", "valid", "validation", "dev", "test")
_JUNK = re.compile(r"\..*|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini", re.IGNORECASE)
_TFDS_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?")
_ONE_READER = threading.Lock()
"""An ArrayRecord file must not be read from two threads at once."""
type Splits = dict[str, Callable[[], Images]]
"""For each split's name, the function that reads it."""


class Dataset(NamedTuple):
    train: Images
    validation: Images | None


def read_dataset(data: str | Path) -> Dataset:
    """A folder with train/ and perhaps val/, one split's folder, or a tensorflow-datasets name."""
    if (train := _first(splits := _splits(data), (_WHOLE, *_TRAIN))) is None:
        raise UserError(f"{data}: has no train split, only {', '.join(splits)}")
    validation = _first(splits, _VALIDATION)
    return Dataset(train(), validation() if validation else None)


def read_images(data: str | Path, labelled: bool = True) -> Images:
    """A folder of images or of classes, or the validation split of what `read_dataset` takes."""
    if (validation := _first(_splits(data), (_WHOLE, *_VALIDATION))) is None:
        raise UserError(f"{data}: has no val split; give the folder of classes to score")
    if not (images := validation()).classes and labelled:
        raise UserError(
            f"{images.sources[0]}: has no class; put each image in a folder named for its class"
        )
    return images


def image_files(folder: Path) -> list[Path]:
    """At any depth, in a fixed order."""
    files = list(_files(folder))
    if others := [path for path in files if not IMAGE_FILE.fullmatch(path.name)]:
        say(f"passing over {len(others)} file(s) with no image's extension, such as {others[0]}")
    return [path for path in files if IMAGE_FILE.fullmatch(path.name)]


def _splits(data: str | Path) -> Splits:
    if not (folder := local_path(data)).is_dir():
        return _tfds_splits(str(data))
    inside = {path.name.casefold(): path for path in _entries(folder) if path.is_dir()}
    # A class can be called train, but then it holds images and not further folders.
    named = {name: inside[name] for name in (*_TRAIN, *_VALIDATION) if name in inside}
    nested = {name for name, path in named.items() if any(map(Path.is_dir, _entries(path)))}
    # A flat test/ holds images to predict, as on Kaggle.
    splits = {name: path for name, path in named.items() if name in nested or name != "test"}
    unlabelled = named.keys() == inside.keys() and named.keys() & {*_TRAIN}
    splits = named if unlabelled and not nested else splits if nested else {_WHOLE: folder}
    return {name: partial(_read_class_folders, path) for name, path in splits.items()}


def _first(splits: Splits, names: tuple[str, ...]) -> Callable[[], Images] | None:
    return next((splits[name] for name in names if name in splits), None)


def _read_class_folders(folder: Path) -> Images:
    entries = _entries(folder)
    loose = [path for path in entries if IMAGE_FILE.fullmatch(path.name) and path.is_file()]
    classes: dict[str, tuple[str, list[Path]]] = {}
    _check_size(folder, total := len(loose), 0)
    for path in filter(Path.is_dir, entries):
        if files := image_files(path):
            classes.setdefault(class_key(path.name), (path.name, []))[1].extend(files)
        _check_size(folder, total := total + len(files), len(classes))
    if loose and classes:
        raise UserError(
            f"{loose[0]}: has no class; put each image in a folder named for its class, or put all "
            "of them in one folder"
        )
    if loose:
        return Images(str(folder), image_files(folder), np.zeros(len(loose), int), ())
    if not classes:
        raise UserError(f"{folder}: has no images; give a folder of images, or of class folders")
    names, groups = zip(*(classes[key] for key in sorted(classes)), strict=True)
    labels = np.repeat(np.arange(len(names)), [len(files) for files in groups])
    return Images(str(folder), [path for files in groups for path in files], labels, names)


def _check_size(folder: Path, images: int, classes: int) -> None:
    if images > MAX_IMAGES or classes > MAX_CLASSES:
        raise UserError(
            f"{folder}: has over {MAX_IMAGES:,} images or {MAX_CLASSES:,} classes; give a part"
        )


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _JUNK.fullmatch(path.name))


def _files(folder: Path) -> Iterator[Path]:
    for path in _entries(folder):
        yield from _files(path) if path.is_dir() else [path]


def _tfds_splits(name: str) -> Splits:
    if not _TFDS_NAME.fullmatch(name) or Path(Path(name).parts[0]).exists():
        raise UserError(f"{name}: not a folder; give class folders or a tensorflow-datasets name")
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(name, file_format="array_record")
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare()
        keys = builder.info.supervised_keys or ("image", "label")
        classes = tuple(builder.info.features[keys[1]].names)
        whole = builder.as_data_source()
        undecoded = builder.as_data_source(decoders={keys[0]: tfds.decode.SkipDecoding()})
    except Exception as error:  # Its builders and their downloaders share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name}: neither a folder nor labelled images of tensorflow-datasets ({cause})"
        ) from None
    read = partial(_read_source, keys, classes)
    return {x: partial(read, f"{name} {x}", whole[x], undecoded[x]) for x in whole}


def _read_source(keys: tuple, classes: tuple, origin: str, whole: Any, undecoded: Any) -> Images:
    image, label = keys
    with _damage_named(origin):
        labels = np.array([record[label] for record in undecoded])
    if (labels < 0).any():
        raise UserError(f"{origin}: has no labels; save its labelled images as class folders")
    sources = [partial(_field, origin, whole, index, image) for index in range(len(labels))]
    return Images(origin, sources, labels, classes)


def _field(origin: str, source: Any, index: int, key: str) -> np.ndarray:
    with _ONE_READER, _damage_named(origin):
        return source[index][key]


@contextlib.contextmanager
def _damage_named(origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its readers and decoders share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{origin}: its prepared copy is damaged ({cause}); delete its folder in "
            "TFDS_DATA_DIR, which is ~/tensorflow_datasets by default"
        ) from None
