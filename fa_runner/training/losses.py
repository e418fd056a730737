"""Mean losses that take class labels or real targets."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Loss = Callable[[Tensor, Tensor], Tensor]


def full_precision(output: Tensor) -> Tensor:
    return output.float() if output.dtype == torch.bfloat16 else output


def _rows(targets: Tensor, output: Tensor, smoothing: float) -> Tensor:
    """Smoothing shares a part of each label out: among the classes, or between no and yes."""
    if targets.is_floating_point():
        rows, choices = targets.view_as(output), 2
    else:
        rows, choices = torch.zeros_like(output).scatter_(1, targets[:, None], 1.0), output.shape[1]
    return rows * (1 - smoothing) + smoothing / choices if smoothing else rows


def cross_entropy(output: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(output, targets, label_smoothing=smoothing)


def binary_cross_entropy(output: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.binary_cross_entropy_with_logits(output, _rows(targets, output, smoothing))


def squared_error(output: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.mse_loss(output, _rows(targets, output, smoothing))


LOSSES: dict[str, Callable[..., Tensor]] = {
    "ce": cross_entropy,
    "bce": binary_cross_entropy,
    "mse": squared_error,
}
