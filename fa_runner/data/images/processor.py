"""Preparing images for published weights, by the library that published them."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fa_runner.errors import SetupError
from fa_runner.hub import library, quiet_transformers

_USUAL_SIDE = 224  # for a processor that does not resize

Picture = Image.Image | Tensor  # a tensor is (channels, rows, columns), and 1 is white
Transform = Callable[[Picture], Tensor]
# On every height and width, so that at another size a crop keeps its share of the image.
Factors = tuple[float, float]


@dataclass(frozen=True)
class Processor:
    definition: str  # JSON of the library, its settings, the channels, and any side of the user's

    @classmethod
    def of(cls, described: Mapping[str, Any], side: int | None) -> "Processor":
        return cls(json.dumps({**described, "side": side}, sort_keys=True))

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a prepared image, with the channels first."""
        return _built(self.definition)[1]

    def __call__(self, pixels: Tensor) -> Tensor:
        """`pixels` are (rows, columns, channels), of bytes or of floats in which 1 is white."""
        transform, (channels, rows, columns) = _built(self.definition)
        picture = _picture(pixels, channels)
        prepared = transform(picture)
        if prepared.shape[1:] != (rows, columns):  # it keeps an image's proportions, or its size
            prepared = transform(_fitted(picture, rows, columns))
        return prepared.float()


def white_level(sample: Tensor) -> int:
    """What stands for white in these images."""
    least, most = map(float, sample.aminmax())
    white = 255 if sample.dtype == torch.uint8 or most > 16 else 1
    # Resizing may have taken floats a little past their range.
    if not (least >= -0.25 * white and most <= 1.25 * white):
        raise SetupError(
            f"The weights need pixels from 0 to 1 or to 255, and these go from {least:.3g} to "
            f"{most:.3g}. If you have scaled them for the model, set dataset.standardize=false."
        )
    return white


def _picture(pixels: Tensor, channels: int) -> Picture:
    """A PIL image, as the libraries expect, unless that would lose levels or channels."""
    from torchvision.transforms import functional

    if pixels.shape[2] not in (1, channels) and (pixels.shape[2], channels) != (3, 1):
        raise SetupError(f"The weights are for {channels} channels, not {pixels.shape[2]}.")
    planes = pixels.permute(2, 0, 1)
    levels = 255 * planes if planes.is_floating_point() else planes.float()
    whole = levels.round().clamp(0, 255)
    if channels in (1, 3) and (levels - whole).abs().max() < 1e-3:
        return functional.to_pil_image(whole.byte()).convert("L" if channels == 1 else "RGB")
    if len(levels) > channels:
        levels = functional.rgb_to_grayscale(levels)
    return levels.expand(channels, -1, -1) / 255


def _fitted(picture: Picture, rows: int, columns: int) -> Picture:
    """Its middle, at this size."""
    from torchvision.transforms import functional

    _, height, width = functional.get_dimensions(picture)
    scale = min(height / rows, width / columns)
    middle = functional.center_crop(picture, [round(rows * scale), round(columns * scale)])
    return functional.resize(middle, [rows, columns])


@functools.lru_cache(maxsize=8)
def _built(definition: str) -> tuple[Transform, tuple[int, int, int]]:
    described = json.loads(definition)
    side = described["side"]
    build = functools.partial(_LIBRARIES[described["library"]], described["settings"])
    blank = _picture(
        torch.zeros(side or _USUAL_SIDE, side or _USUAL_SIDE, 1), described["channels"]
    )
    transform = build((1, 1))
    if side:
        _, rows, columns = transform(blank).shape
        transform = build((side / rows, side / columns))
    channels, rows, columns = transform(blank).shape
    if side and (rows, columns) != (side, side):
        raise SetupError(
            f"The model's image processor gives {rows}×{columns} pixels when it is asked for "
            f"dataset.image_size={side}. Leave that out."
        )
    return transform, (channels, rows, columns)


def _from_timm(settings: dict[str, Any], factors: Factors) -> Transform:
    channels, rows, columns = settings["input_size"]
    size = (channels, round(rows * factors[0]), round(columns * factors[1]))
    return library("timm.data", "timm").create_transform(**settings | {"input_size": size})


def _from_torchvision(settings: dict[str, Any], factors: Factors) -> Transform:
    from torchvision import models

    preset = models.get_weight(settings["weights"]).transforms
    return preset(
        crop_size=round(preset().crop_size[0] * factors[0]),
        resize_size=round(preset().resize_size[0] * factors[0]),
    )


def _from_transformers(settings: dict[str, Any], factors: Factors) -> Transform:
    sizes = {
        key: {edge: round(n * factors[edge == "width"]) for edge, n in settings[key].items() if n}
        for key in ("size", "crop_size")
        if settings.get(key)
    }
    with quiet_transformers() as transformers:
        name = settings["image_processor_type"]
        processor = getattr(transformers, name).from_dict(settings | sizes)

    def transform(picture: Picture) -> Tensor:
        layout = {}
        if isinstance(picture, Tensor):
            picture = 255 * picture
            layout = {"input_data_format": "channels_first"}
        found = processor(picture, return_tensors="pt", **layout)
        if "pixel_values" not in found or found["pixel_values"].ndim != 4:
            raise SetupError(f"{name} turns an image into something else than one of pixels.")
        return found["pixel_values"][0]

    return transform


_LIBRARIES = {
    "timm": _from_timm,
    "torchvision": _from_torchvision,
    "transformers": _from_transformers,
}
