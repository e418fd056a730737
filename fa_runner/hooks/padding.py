"""Which entries of a tensor are real, given a mask of the shape (batch, positions)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fa_runner.hooks.path import Board
from fa_runner.layers.base import Layer
from fa_runner.planning.taps import Tap


def attention_mask(kwargs: Mapping[str, Any]) -> Tensor | None:
    mask = kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    # An encoder's mask says nothing of the decoder's positions, even if they are as many.
    if any(key.startswith("decoder_") for key in kwargs):
        return None
    # An additive mask is 0 where it is real. Otherwise 0 is padding, and the rest may be segments.
    real = mask if mask.dtype == torch.bool else torch.where(mask.min() < 0, mask > -1, mask > 0)
    if not torch.compiler.is_compiling() and not real.any(1).all():
        if mask.is_floating_point() and not mask.any():
            return None  # additive, with no padding
        raise RuntimeError(
            "attention_mask leaves a sample no real position, so it may mean the opposite. "
            "Give the rule one that is false at padding: rule.set_targets(y, mask=...)."
        )
    return real


def real_units(tap: Tap, shape: tuple[int, ...], mask: Tensor | None) -> Tensor | None:
    """It broadcasts to the tapped tensor. None if that has no axis for the mask's positions."""
    if mask is None or len(shape) != 3:
        return None
    real = mask.movedim(0, tap.batch_axis)[..., None] if tap.sequence else mask[:, None]
    fits = all(size in (1, wanted) for size, wanted in zip(real.shape, shape, strict=True))
    return real if fits else None


def real_rows(layer: Layer, tensor: Tensor, board: Board, call: int | None = None) -> Tensor | None:
    """The same for the input or the output of a call of the layer, by default its latest."""
    mask = board.state.taken.mask
    if mask is None:
        return None
    samples, positions = mask.shape
    if layer.channel_axis == -2:
        return mask[:, None] if (len(tensor), tensor.shape[-1]) == mask.shape else None
    if layer.channel_axis != -1:
        return None
    if tensor.ndim == 3:
        fitting = [m for m in (mask, mask.T) if m.shape == tensor.shape[:2]]
        if len(fitting) == 2 and _is_time_first(layer, board.plan.samples):
            return mask.T[..., None]
        return fitting[0][..., None] if fitting else None
    if layer.steps and tensor.shape[:-1] == (samples,):
        step = (board.state.called[layer] - 1 if call is None else call) % positions
        return mask[:, step if layer.steps > 0 else -1 - step, None]
    if tensor.shape[:-1] == (mask.numel(),):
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
