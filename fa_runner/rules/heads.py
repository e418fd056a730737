"""What the heads of the built-in rules share."""

import math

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
        if list(rows.shape[2:]) != self.sides:
            rows = _POOLS[len(self.sides) - 1](rows, self.sides)  # type: ignore[arg-type]
        return rows.flatten(1)
