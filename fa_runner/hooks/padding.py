"""Which entries of a tensor are real, given a mask of the shape (batch, positions)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fa_runner.hooks.state import LateChecks
from fa_runner.layers.base import Layer
from fa_runner.planning.taps import Tap


def attention_mask(kwargs: Mapping[str, Any], checks: LateChecks) -> Tensor | None:
    mask = kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    # An encoder's mask says nothing of the decoder's positions, even if they are as many.
    if any(key.startswith("decoder_") for key in kwargs):
        return None
    # An additive mask is 0 where it is real. Otherwise 0 is padding, and the rest may be segments.
    real = mask
    if mask.dtype != torch.bool:
        additive = (mask.min() < 0) | (~mask.any() & mask.is_floating_point())
        real = torch.where(additive, mask > -1, mask > 0)
    if not torch.compiler.is_compiling():
        checks.require(
            real.any(1).all(),
            "attention_mask leaves a sample no real position, so it may mean the opposite. "
            "Give rule.backward, rule.set_targets or LightningCallback a mask=... that is false "
            "at padding.",
        )
    return real


def real_units(tap: Tap, shape: tuple[int, ...], mask: Tensor | None) -> Tensor | None:
    """The mask, laid out to broadcast to a tapped tensor. None if that lacks its positions."""
    if mask is None or len(shape) != 3:
        return None
    real = mask.movedim(0, tap.batch_axis)[..., None] if tap.sequence else mask[:, None]
    fits = all(size in (1, wanted) for size, wanted in zip(real.shape, shape, strict=True))
    return real if fits else None


def require_mask_fits(tap: Tap, tapped: Tensor, mask: Tensor | None, checks: LateChecks) -> None:
    """Behind a class token or a stride, there is no telling which positions are padding."""
    if mask is not None and tapped.ndim == 3 and real_units(tap, tapped.shape, mask) is None:
        torch.compiler.disable(checks.require)(
            mask.all(),
            f"Tap '{tap.name}' does not have the mask's positions, so its padding would get a "
            "signal. Give rule.backward, rule.set_targets or LightningCallback a mask=... with a "
            "place for each of its positions, a class token's too; or name other taps, with "
            "taps=[...].",
        )


def at_samples(
    layer: Layer, shape: torch.Size, values: Tensor, example: int | None
) -> Tensor | None:
    """A value for each sample, to broadcast to a layer's input or output. None if none fits.

    `example` is the batch size of the dry run, which tells batch from time where they are equal.
    """
    samples = len(values)
    sequence = layer.channel_axis == -1 and len(shape) == 3
    fits_second = sequence and shape[1] == samples
    if fits_second and (shape[0] != samples or _is_time_first(layer, example)):
        return values[None, :, None]
    if len(shape) > 1 and shape[0] == samples:
        return values.view(-1, *[1] * (len(shape) - 1))
    if len(shape) == 2 and shape[0] % samples == 0:
        return at_positions(
            layer, shape, values[:, None].expand(-1, shape[0] // samples), example, 0
        )
    return None


def at_positions(
    layer: Layer, shape: torch.Size, mask: Tensor, example: int | None, call: int
) -> Tensor | None:
    """As `at_samples`, for values of the shape (batch, positions), in call number `call`."""
    samples, positions = mask.shape
    if layer.routed:
        return None
    if layer.channel_axis == -2:
        return mask[:, None] if (shape[0], shape[-1]) == mask.shape else None
    if layer.channel_axis != -1:
        return None
    if len(shape) == 3:
        fitting = [m for m in (mask, mask.T) if m.shape == shape[:2]]
        if len(fitting) == 2 and _is_time_first(layer, example):
            return mask.T[..., None]
        return fitting[0][..., None] if fitting else None
    if layer.steps and shape[:-1] == (samples,):
        step = call % positions
        return mask[:, step if layer.steps > 0 else -1 - step, None]
    if shape[:-1] == (mask.numel(),):
        return (mask.T if layer.time_major else mask).reshape(-1, 1)
    return None


def _is_time_first(layer: Layer, samples: int | None) -> bool:
    shape = layer.input_shape
    if shape is None or (shape[0] == samples) == (shape[1] == samples):
        raise RuntimeError(
            f"Batch and time cannot be told apart at '{layer.name}', so the mask cannot be laid "
            "on it. Attach the rule with an example whose batch size differs from its length."
        )
    return shape[1] == samples
