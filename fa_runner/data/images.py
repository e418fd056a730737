"""Decoding image files of any mode and size to one shape."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from fa_runner.errors import SetupError, first_line

# Formats that Pillow may lack a decoder for are listed too: an error is better than a lost class.
SUFFIXES = {
    *(".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".jp2"),
}
_SURVEYED = 5000
_LARGEST_AUTOMATIC_SIDE = 224


@dataclass
class ImageFiles:
    paths: list[Path]
    labels: list[int]
    size: tuple[int, int]  # rows, columns
    channels: int

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with _opened(self.paths[index]) as image:
            pixels = normalised_pixels(ImageOps.exif_transpose(image), self.size, self.channels)
        return torch.from_numpy(pixels), self.labels[index]


def normalised_pixels(image: Image.Image, size: tuple[int, int], channels: int) -> np.ndarray:
    """Bytes of the shape (rows, columns, channels); other sizes are scaled, then centre-cropped."""
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != size[::-1]:
        image = ImageOps.fit(image, (size[1], size[0]))
    return np.array(image).reshape(*size, channels)


def survey(paths: Sequence[Path]) -> tuple[tuple[int, int], int]:
    """The commonest size, and 3 channels unless every image is grey."""
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for path in paths[:: max(1, len(paths) // _SURVEYED)]:
        with _opened(path) as image:
            sizes[image.height, image.width] += 1
            grey &= Image.getmodebase(image.mode) == "L"
    size = sizes.most_common(1)[0][0]
    if max(size) > _LARGEST_AUTOMATIC_SIDE:
        size = (_LARGEST_AUTOMATIC_SIDE, _LARGEST_AUTOMATIC_SIDE)
    return size, 1 if grey else 3


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else None
        raise SetupError(
            f"Cannot read {path}: {cause or first_line(error)}. Replace or remove it."
        ) from None
