"""Max-pooling, written so that Inductor makes quick code of it.

Inductor's own backward pass scatters by indices, in another memory layout. Where the windows tile
the map, each window's corners can be compared instead, and that fuses with the operations around.
"""

import functools
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _tiles(maps: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any) -> bool:
    is_plain = set(kernel) == set(stride or kernel) == {2} and not any(padding)
    return (
        is_plain
        and set(dilation) == {1}
        and maps.ndim == 4
        and not any(side % 2 for side in maps.shape[2:])
    )


def _windows(maps: Tensor) -> Tensor:
    """(batch, rows, 2, columns, 2, channels)"""
    return maps.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))


def _corners(maps: Tensor) -> list[Tensor]:
    return [_windows(maps)[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]


def _backward(gradient: Tensor, maps: Tensor, *options: Any) -> Any:
    """As in PyTorch, the first of equal corners gets the gradient."""
    if not _tiles(maps, *options[:4]):
        return NotImplemented
    corners = _corners(maps)
    largest, winner = functools.reduce(torch.maximum, corners), torch.full_like(corners[0], 3)
    for number in (2, 1, 0):
        winner = torch.where(corners[number] == largest, number, winner)
    numbers = torch.arange(4, dtype=maps.dtype, device=maps.device).view(2, 1, 2, 1)
    spread = (it[:, :, None, :, None] for it in (winner, gradient.permute(0, 2, 3, 1)))
    chosen = torch.where(next(spread) == numbers, next(spread), 0)
    return chosen.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


FOR_COMPILER = {aten.max_pool2d_with_indices_backward.default: _backward}
