"""One image, from a file as people save it to a square of RGB bytes."""

import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from runkit.errors import UserError
from skipnet.vision.card import Preprocessing
from skipnet.vision.data.decoding import decode, in_rgb

type Pixels = UInt8[np.ndarray, "height width 3"]
type Source = Path | Image.Image | np.ndarray | Callable[[], np.ndarray]
"""A file, a picture, its bytes, or a function that fetches them."""
IMAGE_FILE = re.compile(r"(?i).*\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|jpe|p[gnp]m|png|tiff?|webp)")
OVERSAMPLING = 2
SMALLEST_CROP = 0.35
"""Of an image's area, in training."""


def open_image(source: Source, side: int) -> Image.Image:
    """Upright, in RGB, and with anything transparent shown on white.

    A JPEG that is many times `side` is decoded at a fraction of its size, which is much faster.
    """
    if isinstance(source, Path):
        return decode(source, OVERSAMPLING * side)
    try:
        return in_rgb(source if isinstance(source, Image.Image) else _from_array(source))
    except ValueError as error:
        raise UserError(f"an image is not readable ({error}); give 8 or 16 bits") from None


def centre_crop(source: Source, preprocessing: Preprocessing) -> Pixels:
    """The square that a model is scored on."""
    size, resize = preprocessing.size, preprocessing.resize
    picture = open_image(source, resize)
    shorter = min(picture.size)
    shape = [resize if preprocessing.stretch else resize * side // shorter for side in picture.size]
    # Resizing only the crop gives the same pixels, and bounds the work for a thin image.
    scales = np.divide(picture.size, shape)
    corner = (np.array(shape) - size) // 2
    return _resized(picture, corner * scales, size * scales, preprocessing)


def random_crop(source: Source, preprocessing: Preprocessing, rng: np.random.Generator) -> Pixels:
    """A random crop, mirrored half of the time."""
    picture = open_image(source, preprocessing.resize)
    side = math.sqrt(rng.uniform(SMALLEST_CROP, 1) * math.prod(picture.size))
    sides = np.minimum(side * (4 / 3) ** (rng.uniform(-0.5, 0.5) * np.array([1, -1])), picture.size)
    pixels = _resized(picture, rng.random(2) * (picture.size - sides), sides, preprocessing)
    return pixels[:, ::-1] if rng.random() < 0.5 else pixels


def _resized(
    picture: Image.Image, corner: np.ndarray, sides: np.ndarray, preprocessing: Preprocessing
) -> Pixels:
    box = *np.maximum(corner, 0), *np.minimum(corner + sides, picture.size)
    method = Image.Resampling[preprocessing.interpolation.upper()]
    return np.asarray(picture.resize((preprocessing.size,) * 2, method, box))


def _from_array(source: np.ndarray | Callable[[], np.ndarray]) -> Image.Image:
    array = source() if callable(source) else source
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            f"an image is {array.dtype} {array.shape}; give uint8, height by width by channels"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
