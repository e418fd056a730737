"""From stored samples to a model's inputs: scaling, whitening and augmentation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fa_runner.data.images.processor import Processor
from fa_runner.data.source import IGNORED
from fa_runner.errors import SetupError

_FAR = 1000  # a mean of so many deviations leaves float32 too few digits, as timestamps do


def moments(sample: Tensor, constant: float = 1.0) -> tuple[Tensor, Tensor]:
    """The mean and deviation along the last axis, in float64. `constant` stands for a zero one."""
    rows = sample.flatten(0, -2)
    if sample.dtype == torch.uint8 and sample.shape[-1] <= 4:  # pixels are quicker to count
        counts = torch.stack([channel.bincount(minlength=256) for channel in rows.T], 1)
        levels = torch.arange(256, dtype=torch.float64)[:, None]
        mean = (counts * levels).sum(0) / len(rows)
        squares = (counts * (levels - mean).square()).sum(0)
    else:
        chunks = rows.split(2**20 // sample.shape[-1] + 1)
        mean = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0) / len(rows)
        squares = torch.stack([(chunk - mean).square().sum(0) for chunk in chunks]).sum(0)
    deviation = (squares / len(rows)).sqrt()
    rounding = (1e-13 if sample.dtype == torch.float64 else 1e-7) * mean.abs()
    return mean, torch.where(deviation > rounding, deviation, constant)


def has_channels_first(shape: Sequence[int]) -> bool | None:
    """For one image's shape. None if both its first and its last axis could be, or neither."""
    return None if (shape[0] <= 4) == (shape[2] <= 4) else shape[0] <= 4


def narrowed(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each split's float64 values as float32, unless that would lose their differences."""
    mean, deviation = moments(parts["train"], constant=math.inf)
    dtype = torch.float64 if (mean.abs() > _FAR * deviation).any() else torch.float32
    return {split: values.to(dtype) for split, values in parts.items()}


def target_scaling(encoding: Mapping[str, Any] | None) -> "Scaling | None":
    """From the units of a user's amounts to those that are learned."""
    if not (columns := (encoding or {}).get("targets")):
        return None
    pairs = torch.tensor([[c["mean"], c["scale"]] for c in columns], dtype=torch.float64)
    return Scaling.of(*pairs.T)


@dataclass(frozen=True)
class Scaling:
    """(x − mean) / deviation, per channel or feature. Bytes are first scaled to [0, 1]."""

    factor: Tensor
    offset: Tensor
    whitening: Tensor | None = None  # a filter for the scaled images
    size: tuple[int, int] | None = None  # to which they are stretched
    processor: str | None = None  # the definition of one that gets the scaled images instead
    pads_first: bool = False  # the padding of tokens is moved in front of them

    @classmethod
    def from_checkpoint(cls, saved: Mapping[str, Any]) -> "Scaling":
        return cls(*(saved[f"input_{field.name}"] for field in fields(cls)))

    def for_checkpoint(self) -> dict[str, Any]:
        return {f"input_{name}": value for name, value in vars(self).items()}

    @classmethod
    def fit(cls, sample: Tensor, standardize: bool) -> "Scaling":
        unit = 1 / 255 if sample.dtype == torch.uint8 else 1.0
        if not standardize:
            return cls(torch.tensor([unit]), torch.zeros(1))
        return cls.of(*moments(sample, constant=1 / unit))

    @classmethod
    def through(cls, processor: Processor, white: int) -> "Scaling":
        _, rows, columns = processor.shape
        factor = torch.tensor([1 / white])
        return cls(factor, torch.zeros(1), size=(rows, columns), processor=processor.definition)

    @classmethod
    def of(cls, mean: Tensor, deviation: Tensor) -> "Scaling":
        dtype = torch.float64 if (mean.abs() > _FAR * deviation).any() else torch.float32
        return cls((1 / deviation).to(dtype), (-mean / deviation).to(dtype))

    def shape_from(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A grey image gets a channel for each factor."""
        return (max(shape[0], len(self.factor)), *shape[1:]) if self.size else shape

    def undone(self, scaled: Tensor) -> Tensor:
        return (scaled - self.offset.to(scaled.device)) / self.factor.to(scaled.device)

    def to(self, device: torch.device) -> "Scaling":
        whitening = None if self.whitening is None else self.whitening.to(device)
        factor = self.factor.to(device)
        offset = self.offset.to(device)
        return replace(self, factor=factor, offset=offset, whitening=whitening)

    def __call__(self, stored: Tensor) -> Tensor:
        if stored.dtype in (torch.int32, torch.int64):
            return _padded_first(stored) if self.pads_first else stored  # tokens
        if stored.ndim != 4:
            return _scaled(stored, self.factor, self.offset)
        if self.processor:
            scaled = _scaled(stored, self.factor, self.offset).cpu()
            images = torch.stack(list(map(Processor(self.processor), scaled))).to(stored.device)
        else:
            images = self._images(stored)
        return images if self.whitening is None else whitened(images, self.whitening)

    def _images(self, stored: Tensor) -> Tensor:
        if stored.shape[3] < len(self.factor):  # grey images, for weights that take colour
            stored = stored.expand(-1, -1, -1, len(self.factor))
        # One long row of factors per image row is far faster than broadcasting three channels.
        repeats = stored.shape[2] * stored.shape[3] // len(self.factor)
        factor = self.factor
        offset = self.offset
        if len(factor) > 1:
            factor = factor.repeat(repeats)
            offset = offset.repeat(repeats)
        images = _scaled(stored.flatten(2), factor, offset).view(stored.shape).permute(0, 3, 1, 2)
        if self.size and images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode="bicubic", antialias=True)
        return images


def _padded_first(tokens: Tensor) -> Tensor:
    return tokens.gather(-1, (tokens != IGNORED).byte().argsort(dim=-1, stable=True))


def _scaled(stored: Tensor, factor: Tensor, offset: Tensor) -> Tensor:
    """Three times as quick as `addcmul`, which is not vectorised for a single factor."""
    return stored.to(factor.dtype, copy=True).mul_(factor).add_(offset).float()


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    crop: int = 0  # the largest shift in pixels; the border is mirrored

    def __bool__(self) -> bool:
        return self.flip or self.crop > 0

    def draw(self, samples: int, generator: torch.Generator) -> Tensor:
        """For each sample: its shift down, its shift right, and whether it is flipped."""
        shifts = torch.randint(-self.crop, self.crop + 1, (samples, 2), generator=generator)
        flips = torch.randint(1 + self.flip, (samples, 1), generator=generator)
        return torch.cat([shifts, flips], 1)

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        count, height, width, channels = images.shape
        rows = _shifted(height, draws[:, 0:1])
        columns = _shifted(width, draws[:, 1:2])
        columns = torch.where(draws[:, 2:3] == 1, columns.flip(1), columns)
        rows = (rows + torch.arange(count, device=images.device)[:, None] * height) * width
        pixels = (rows[:, :, None] + columns[:, None, :]).flatten()
        return images.reshape(-1, channels).index_select(0, pixels).view(images.shape)


def _shifted(length: int, shifts: Tensor) -> Tensor:
    places = (torch.arange(length, device=shifts.device) + shifts).abs()
    return length - 1 - (length - 1 - places).abs()


SAMPLED_NUMBERS = 2**23  # how much of the training set the filter is fitted to
_DAMPING = 0.01  # of the mean eigenvalue, so that the faintest patterns, which are noise, stay so


def fit_filter(images: Tensor, side: int) -> Tensor:
    """The rows of (covariance + damping)^-½ that give a patch's centre, at unit output variance."""
    if images.ndim != 4 or side % 2 == 0 or side > min(images.shape[2:]):
        raise SetupError(
            f"dataset.whiten_patches={side} must be odd, and needs images at least that large. "
            f"The inputs have the shape {tuple(images.shape[1:])}."
        )
    patches = F.unfold(images, side, stride=side).transpose(1, 2).flatten(0, 1).double()
    covariance = torch.atleast_2d(patches.T.cov(correction=0))
    values, vectors = torch.linalg.eigh(covariance)
    if values.mean() <= 0:
        raise SetupError("dataset.whiten_patches needs images that vary, and these are all alike.")
    inverse_root = (vectors * (values + _DAMPING * values.mean()).rsqrt()) @ vectors.T
    rows = inverse_root[side**2 // 2 :: side**2]
    variance = (rows @ covariance @ rows.T).diagonal().mean()
    return (rows / variance.sqrt()).unflatten(1, (-1, side, side)).float()


def whitened(images: Tensor, weight: Tensor) -> Tensor:
    """A border of zeros would be an edge, and edges are what the filter brings out."""
    return F.conv2d(F.pad(images, [weight.shape[-1] // 2] * 4, mode="replicate"), weight)
