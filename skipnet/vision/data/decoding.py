"""An image as people save it, made upright and RGB. A large one is held in memory only once."""

import math
import threading
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from runkit.errors import UserError
from skipnet.vision.data import bit_depth

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
"""Pillow would also take PostScript, and run it."""
LARGE_PIXELS, REDUCED_PIXELS = 2**24, 2**22
"""An image with more than the first is averaged down to at most the second."""
MAX_SIDE = 1_000_000
MAX_PIXELS = {"WEBP": 60_000_000, "AVIF": 60_000_000}
"""Their decoders hold several copies. Pillow limits the other formats."""
TILE_SIDE = 128
"""In pixels of the reduced image."""
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ONE_LARGE_IMAGE = threading.Lock()


def decode(path: Path, least_side: int) -> Image.Image:
    """A JPEG that is many times `least_side` is decoded at a fraction of its size."""
    try:
        with Image.open(path, formats=FORMATS) as picture:
            picture.draft(None, (least_side, least_side))
            _check_size(picture)
            with _ONE_LARGE_IMAGE if _is_large(picture) else nullcontext(), closing(picture):
                return in_rgb(picture)
    except Exception as error:  # The errors of Pillow's decoders share no base class.
        raise UserError(f"{path}: not a readable image ({error}); replace or remove it") from None


def in_rgb(picture: Image.Image) -> Image.Image:
    """Upright, in 8 bits, and with anything transparent shown on white."""
    if picture.mode == "F":
        raise ValueError("its floating-point values have no known range")
    if picture.mode.startswith("I"):
        picture = bit_depth.in_8_bits(_channels(picture), picture)
    elif bit_depth.has_low_bytes(picture):
        with closing(Image.open(picture.filename, formats=FORMATS)) as high:  # type: ignore[attr-defined]
            values = 256 * _channels(high)
        with closing(Image.open(picture.filename, formats=FORMATS)) as low:  # type: ignore[attr-defined]
            order = bit_depth.select_low_bytes(low)
            values += _channels(low)[..., order]
        picture = bit_depth.in_8_bits(values, picture)
    return _converted(picture, _on_white)


def _check_size(picture: Image.Image) -> None:
    if max(picture.size) > MAX_SIDE:
        raise ValueError(f"a side is over the limit of {MAX_SIDE:,} pixels")
    if math.prod(picture.size) > (limit := MAX_PIXELS.get(picture.format or "", math.inf)):
        raise ValueError(f"it is over the limit of {limit:,} pixels for {picture.format}")


def _is_large(picture: Image.Image) -> bool:
    return math.prod(picture.size) > LARGE_PIXELS


def _converted(picture: Image.Image, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    picture.load()
    result = _reduced(picture, convert) if _is_large(picture) else convert(picture)
    try:
        # ImageOps.exif_transpose also rewrites the other tags, and fails on any of a wrong type.
        method = _UPRIGHT[picture.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # With no readable orientation, viewers show it as it is stored.
        return result
    return result.transpose(method)


def _reduced(picture: Image.Image, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    """Tile by tile, since each conversion makes a copy."""
    width, height = picture.size
    factor = math.ceil((width * height / REDUCED_PIXELS) ** 0.5)
    mode, step = convert(picture.crop((0, 0, 1, 1))).mode, factor * TILE_SIDE
    result = Image.new(mode, (math.ceil(width / factor), math.ceil(height / factor)))
    for top in range(0, height, step):
        for left in range(0, width, step):
            tile = picture.crop((left, top, min(left + step, width), min(top + step, height)))
            result.paste(convert(tile).reduce(factor), (left // factor, top // factor))
    return result


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _channels(picture: Image.Image) -> bit_depth.Values:
    def channel(index: int, tile: Image.Image) -> Image.Image:
        return Image.fromarray(np.atleast_3d(np.asarray(tile))[..., index].astype(np.float32))

    indices = range(len(picture.getbands()))
    return np.dstack([_converted(picture, partial(channel, index)) for index in indices])
