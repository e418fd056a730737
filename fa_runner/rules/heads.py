"""What the heads of the built-in rules share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import SetupError
from fa_runner.rules.tap_rule import Site

_POOLS = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)


class Pooled(nn.Module):
    """A row as a vector. A conv map's sides are halved until it has at most `most` numbers."""

    def __init__(self, site: Site, most: int) -> None:
        super().__init__()
        if most < 1:
            raise SetupError(f"head_inputs must be 1 or more, not {most}.")
        channels, *sides = site.shape
        while channels * math.prod(sides) > most and math.prod(sides) > 1:
            sides = [math.ceil(side / 2) for side in sides]
        self.sides, self.width = sides, channels * math.prod(sides)

    def forward(self, rows: Tensor) -> Tensor:
        if list(rows.shape[2:]) == self.sides:
            return rows.flatten(1)
        if not torch.are_deterministic_algorithms_enabled():
            return _POOLS[len(self.sides) - 1](rows, self.sides).flatten(1)  # type: ignore[arg-type]
        # On a GPU that function has no deterministic backward pass, and a product has.
        for side in self.sides:
            units = torch.eye(rows.shape[2], dtype=rows.dtype, device=rows.device)
            rows = rows.movedim(2, -1) @ F.adaptive_avg_pool1d(units, side)
        return rows.flatten(1)
