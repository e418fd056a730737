"""Mean losses that take class labels or real targets."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Loss = Callable[[Tensor, Tensor], Tensor]


def _full_precision(output: Tensor) -> Tensor:
    return output.float() if output.dtype == torch.bfloat16 else output


def _rows(targets: Tensor, output: Tensor) -> Tensor:
    if targets.is_floating_point():
        return targets.view_as(output)
    return torch.zeros_like(output).scatter_(1, targets[:, None], 1.0)


def cross_entropy(output: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(_full_precision(output), targets)


def binary_cross_entropy(output: Tensor, targets: Tensor) -> Tensor:
    output = _full_precision(output)
    return F.binary_cross_entropy_with_logits(output, _rows(targets, output))


def squared_error(output: Tensor, targets: Tensor) -> Tensor:
    output = _full_precision(output)
    return F.mse_loss(output, _rows(targets, output))


LOSSES: dict[str, Loss] = {"ce": cross_entropy, "bce": binary_cross_entropy, "mse": squared_error}
