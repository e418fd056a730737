"""Decoding image files of any mode and size into arrays of one shape."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from fa_runner.data.images.processor import Processor
from fa_runner.errors import SetupError, first_line

# Formats that Pillow may lack a decoder for are listed too: an error is better than a lost class.
SUFFIXES = {
    *(".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *(".dib", ".jpe", ".pbm", ".pcx", ".pnm", ".qoi", ".tga"),
    *(".avif", ".heic", ".heif", ".jp2", ".jxl"),
}
_SURVEYED = 5000
_LARGEST_AUTOMATIC_SIDE = 224


@dataclass(frozen=True)
class ImageForm:
    size: tuple[int, int]  # rows, columns
    channels: int
    deep: bool  # held as floats, because bytes would lose levels

    @property
    def bytes(self) -> int:
        return self.size[0] * self.size[1] * self.channels * (4 if self.deep else 1)


@dataclass
class ImageFiles:
    paths: list[Path]
    labels: list[int]
    form: ImageForm
    processor: Processor | None = None

    @property
    def description(self) -> bytes:
        """Of how the files are read and labelled."""
        definition = self.processor.definition if self.processor else ""
        return (repr((self.form, self.labels)) + definition).encode()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return read_image(self.paths[index], self.form, self.processor), self.labels[index]


def read_image(path: Path, form: ImageForm, processor: Processor | None = None) -> torch.Tensor:
    with _opened(path) as image:
        return pixels_of(image, form, processor)


def read_small(path: Path, form: ImageForm) -> torch.Tensor:
    """For a thumbnail. A JPEG file is much quicker to decode at a part of its size."""
    with _opened(path) as image:
        image.draft(None, form.size[::-1])
        return pixels_of(image, form, None)


def pixels_of(image: Image.Image, form: ImageForm, processor: Processor | None) -> torch.Tensor:
    """With the channels last. A processor gets the whole image, at its own size."""
    if not processor:
        return torch.from_numpy(normalised_pixels(image, form.size, form.channels, form.deep))
    whole = torch.from_numpy(normalised_pixels(image, None, form.channels, form.deep))
    return processor(whole).permute(1, 2, 0).contiguous()


def survey(paths: Sequence[Path]) -> tuple[ImageForm, list[str]]:
    """The commonest size, 3 channels unless every image is grey, and notes on their depth."""
    sizes: Counter[tuple[int, int]] = Counter()
    depths: Counter[bool] = Counter()
    notes: list[str] = []
    grey = True
    deep = False
    for path in paths[:: max(1, len(paths) // _SURVEYED)]:
        with _opened(path) as image:
            sizes[image.height, image.width] += 1
            grey &= Image.getmodebase(image.mode) == "L"
            depths[is_deep(image)] += 1
            if not notes and is_cut_to_bytes(image):
                notes.append(
                    f"Only the top 8 of 16 bits are read from files such as {path}. "
                    "Save them as grey or RGB to keep all."
                )
            if not deep and (levels := deep_levels(image)) is not None:
                deep = bool((levels % 257).any())  # or else it is an 8-bit image, saved wider
    if deep and depths[False]:
        notes.append("Images of 8 and of 16 bits are mixed: 255 and 65,535 both count as white.")
    size = sizes.most_common(1)[0][0]
    if max(size) > _LARGEST_AUTOMATIC_SIDE:
        size = (_LARGEST_AUTOMATIC_SIDE, _LARGEST_AUTOMATIC_SIDE)
    return ImageForm(size, 1 if grey else 3, deep), notes


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else None
        raise SetupError(
            f"Cannot read {path}: {cause or first_line(error)}. Replace or remove it."
        ) from None


_DEEP_COLOUR = re.compile("RGBA?;16[BLN]")
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)  # as Pillow's


def normalised_pixels(
    image: Image.Image, size: tuple[int, int] | None, channels: int, deep: bool = False
) -> np.ndarray:
    """(rows, columns, channels) of bytes or, if `deep`, of floats in which 1 is white.

    Other sizes are scaled, then centre-cropped.
    """
    levels = deep_levels(image)
    if levels is not None and deep:
        return _fitted(levels / np.float32(65535), size or levels.shape[:2], channels)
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
    size = size or (image.height, image.width)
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
    """Pillow's names for the file's pixel formats. They are empty once it is decoded."""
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
