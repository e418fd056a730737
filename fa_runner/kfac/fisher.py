"""Errors whose second moment is the Hessian of one sample's loss at the model's output.

The losses are those of PyTorch with a mean reduction, so BCE and MSE average over the C outputs.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor


def sampled_error(loss: str, output: Tensor, generator: torch.Generator) -> Tensor:
    """The error for a target drawn from the model's own prediction. Classes are the last axis."""
    outputs = output.shape[-1]
    draw = output.new_empty(output.shape)
    if loss == "mse":
        return draw.normal_(generator=generator) * math.sqrt(2 / outputs)
    if loss == "bce":
        chance = output.sigmoid()
        return (chance - (draw.uniform_(generator=generator) < chance).int()) / math.sqrt(outputs)
    chance = output.softmax(-1)
    # By the cumulative sum, as `multinomial` would wait for the host to check its input.
    passed = chance.cumsum(-1) < draw[..., :1].uniform_(generator=generator)
    drawn = passed.sum(-1, keepdim=True).clamp(max=outputs - 1)
    return chance - torch.zeros_like(chance).scatter_(-1, drawn, 1.0)


def exact_errors(loss: str, output: Tensor) -> Iterator[Tensor]:
    """The C columns of a square root of the Hessian."""
    outputs = output.shape[-1]
    for unit in torch.eye(outputs, dtype=output.dtype, device=output.device):
        if loss == "mse":
            yield unit.expand_as(output) * math.sqrt(2 / outputs)
        elif loss == "bce":
            yield unit * (output.sigmoid() * (-output).sigmoid() / outputs).sqrt()
        else:
            chance = output.softmax(-1)
            yield (chance - unit) * (chance * unit).sum(-1, keepdim=True).sqrt()


def with_random_signs(error: Tensor, generator: torch.Generator) -> Tensor:
    """Keeps each sample's square, and makes the products between samples average to zero."""
    flipped = error.new_empty(*error.shape[:-1], 1).uniform_(generator=generator) < 0.5
    return torch.where(flipped, -error, error)
