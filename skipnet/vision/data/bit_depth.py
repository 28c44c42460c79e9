"""16-bit files, in which cameras and scanners also store 8 to 14 bits without scaling them."""

import re
import sys
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import ExifTags, Image

type Values = Float[np.ndarray, "height width channels"]
DEPTHS = (8, 10, 12, 14, 16)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA|CMYK|[RGBA]);16[BLN]")
"""Pillow's raw modes that keep only the high byte of each value."""
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SEPARATE_PLANES = 2


def has_low_bytes(picture: Any) -> bool:
    """Whether it is a file, not yet loaded, of which Pillow would drop the low bytes."""
    is_file = getattr(picture, "filename", None) and picture.format in ("PNG", "TIFF")
    return bool(is_file and picture.tile and _DEEP_COLOUR.fullmatch(_raw_mode(picture.tile[0])))


def select_low_bytes(picture: Any) -> list[int]:
    """Makes it load with the other byte order. Returns the channels that then hold low bytes."""

    def swapped(tile: Any) -> Any:
        mode = _raw_mode(tile)
        mode = "RGBA" if mode == "LA;16B" else mode[:-1] + _OTHER_ORDER[mode[-1]]
        return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))

    grey = _raw_mode(picture.tile[0]) == "LA;16B"
    picture.tile = list(map(swapped, picture.tile))
    return [1, 1, 1, 3] if grey else list(range(len(picture.getbands())))


def in_8_bits(values: Values, source: Image.Image) -> Image.Image:
    """White is the top of the least usual depth that holds the values."""
    if values.min() < 0 or values.max() >= 2**16:
        raise ValueError("its values are not from 0 to 65,535, so they have no known range")
    tags = getattr(source, "tag_v2", {})
    separate = tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    if separate and values.shape[2] > 1 and values[..., :3].max() < 2 ** DEPTHS[-2]:
        raise ValueError("its colours are in separate planes, and use under 16 bits")
    stated = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    # Opacity has a range of its own.
    for part in np.split(values, [3], axis=2) if source.mode == "RGBA" else [values]:
        part /= 2 ** ((stated if stated < 16 else _depth(part)) - 8)
    mode = "L" if values.shape[2] == 1 else source.mode
    return Image.frombytes(mode, values.shape[1::-1], values.astype(np.uint8).tobytes())


def _depth(values: Values) -> int:
    # Bytes that were widened to 16 bits show it, however dark they are.
    if not ((values % 257).any() and (values % 256).any()):
        return 16
    largest = values.max()
    return next(bits for bits in DEPTHS if largest < 2**bits)


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]
