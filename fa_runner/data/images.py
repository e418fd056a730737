"""Image files, and the one form that they are all brought to."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

from fa_runner.data.pixels import deep_levels, is_cut_to_bytes, is_deep, normalised_pixels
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

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return read_image(self.paths[index], self.form), self.labels[index]


def read_image(path: Path, form: ImageForm) -> torch.Tensor:
    with _opened(path) as image:
        return torch.from_numpy(normalised_pixels(image, form.size, form.channels, form.deep))


def survey(paths: Sequence[Path]) -> tuple[ImageForm, list[str]]:
    """The commonest size, 3 channels unless every image is grey, and notes on their depth."""
    sizes: Counter[tuple[int, int]] = Counter()
    depths: Counter[bool] = Counter()
    notes: list[str] = []
    grey, deep = True, False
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
