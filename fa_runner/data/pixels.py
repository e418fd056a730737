"""One image of any mode and size, as an array of one shape."""

import re
from typing import Any

import numpy as np
from PIL import Image, ImageOps

_DEEP_COLOUR = re.compile("RGBA?;16[BLN]")
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)  # as Pillow's


def normalised_pixels(
    image: Image.Image, size: tuple[int, int], channels: int, deep: bool = False
) -> np.ndarray:
    """(rows, columns, channels) of bytes or, if `deep`, of floats in which 1 is white.

    Other sizes are scaled, then centre-cropped.
    """
    levels = deep_levels(image)
    if levels is not None and deep:
        return _fitted(levels / np.float32(65535), size, channels)
    if levels is not None:
        if levels.max() < 2**14 and (levels % 257).any():
            raise ValueError("it has more than 8 bits, unlike the images around it")
        coarse = (levels // 257).astype(np.uint8)
        image = Image.fromarray(coarse[..., 0] if coarse.shape[2] == 1 else coarse)
    else:
        image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != size[::-1]:
        image = ImageOps.fit(image, (size[1], size[0]))
    pixels = np.array(image).reshape(*size, channels)
    return pixels / np.float32(255) if deep else pixels


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or bool(_DEEP_COLOUR.search(_stored_modes(image)))


def is_cut_to_bytes(image: Image.Image) -> bool:
    return not is_deep(image) and bool(re.search(";16[BLN]", _stored_modes(image)))


def deep_levels(image: Image.Image) -> np.ndarray | None:
    """The 16-bit values, upright, as (rows, columns, 1 or 3). None for an 8-bit image."""
    if not is_deep(image):
        return None
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(ImageOps.exif_transpose(image))[..., None]
        if image.mode == "F" or levels.min() < -(2**15) or levels.max() >= 2**16:
            raise ValueError("its 32-bit pixels have no known range; save it with 8 or 16 bits")
        return levels.astype(np.float32)
    levels = 256 * _colour_bytes(image, low=False) + _colour_bytes(image, low=True)
    if levels.shape[2] == 4:
        alpha = levels[..., 3:] / 65535
        levels = levels[..., :3] * alpha + 65535 * (1 - alpha)
    return levels


def _stored_modes(image: Image.Image) -> str:
    """Empty once the image is decoded."""
    return str([tile[3] for tile in getattr(image, "tile", ())])


def _colour_bytes(image: Any, low: bool) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour; told the other byte order, it keeps the low."""

    def swapped(mode: Any) -> Any:
        if isinstance(mode, tuple):
            return (swapped(mode[0]), *mode[1:])
        return mode[:-1] + ("L" if mode.endswith("B") else "B")

    with Image.open(image.filename) as again:
        if low:
            again.tile = [tile._replace(args=swapped(tile.args)) for tile in again.tile]
        return np.asarray(ImageOps.exif_transpose(again), dtype=np.float32)


def _fitted(pixels: np.ndarray, size: tuple[int, int], channels: int) -> np.ndarray:
    if pixels.shape[2] > channels:
        pixels = (pixels @ _LUMA)[..., None]
    if pixels.shape[:2] != size:
        planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0))
        pixels = np.stack([np.asarray(ImageOps.fit(p, (size[1], size[0]))) for p in planes], -1)
    return np.broadcast_to(pixels, (*size, channels)).copy()
