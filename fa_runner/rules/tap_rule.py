"""Rules that work out a signal at each tap, perhaps with a small network of their own there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import SetupError
from fa_runner.rules.base import DRAWING, LIMITS, PROJECTING, Batch, Rule
from fa_runner.rules.feedback import Channel


@dataclass(frozen=True)
class Site:
    """A tap, as a rule knows it before training."""

    name: str
    shape: tuple[int, ...]  # of one row: (features,), or (channels, *positions) for a conv map
    outputs: int


@dataclass
class Visit:
    """One tap in one pass. Each position of a sequence is a row, and padding is left out."""

    name: str
    activity: Tensor  # h, of the shape (rows, *site.shape)
    head: Any
    error: Tensor  # e, of the shape (rows, outputs)
    batch: Batch
    task_loss: Callable[[Tensor], Tensor]  # of logits of the shape (rows, outputs)
    channel: Channel

    @cached_property
    def prediction(self) -> Any:
        return self.head(self.activity)

    def pull_back(self, result: Tensor, vector: Tensor) -> Tensor:
        """vector · ∂result/∂h"""
        return torch.autograd.grad(result, self.activity, vector, retain_graph=True)[0]


class TapRule(Rule):
    """Define `objective`, `signal` or both. The output layer gets its true gradient."""

    tapped = needs_targets = True
    ignores = DRAWING | PROJECTING
    refuses = LIMITS

    def __init__(
        self,
        *,
        head_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        update_in_forward: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.head_loss = head_loss
        self.update_in_forward = update_in_forward

    def head(self, site: Site) -> nn.Module | None:
        """A network that the rule owns at this tap. Its initial values follow from the seed."""
        return None

    def objective(self, visit: Visit) -> Tensor | None:
        """A mean loss, which trains the head."""
        return None

    def signal(self, visit: Visit) -> Tensor | None:
        """What reaches h, if that is not the gradient of `objective`."""
        return None

    @property
    def teaches_taps(self) -> bool:
        return self.defines("objective", TapRule) or self.defines("signal", TapRule)

    def check(self) -> None:
        if not (self.teaches_taps or self.owns_pass):
            raise SetupError(f"{self.name} must define objective(visit) or signal(visit).")
        if self.update_in_forward and (self.needs_error or self.owns_pass):
            raise SetupError(
                f"{self.name} needs the output's error, so it cannot update_in_forward."
            )


CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_POOLS = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)


class Pooled(nn.Module):
    """A row as a vector. A conv map's sides are halved until it has at most `most` numbers."""

    def __init__(self, site: Site, most: int) -> None:
        super().__init__()
        channels, *sides = site.shape
        while channels * math.prod(sides) > most and math.prod(sides) > 1:
            sides = [math.ceil(side / 2) for side in sides]
        self.sides = sides
        self.width = channels * math.prod(sides)

    def forward(self, rows: Tensor) -> Tensor:
        if not self.sides and rows.ndim == 2:
            return rows
        if list(rows.shape[2:]) == self.sides:
            return rows.flatten(1)
        if not any(size % side for size, side in zip(rows.shape[2:], self.sides, strict=True)):
            return self._mean_of_tiles(rows)
        if not torch.are_deterministic_algorithms_enabled():
            return _POOLS[len(self.sides) - 1](rows, self.sides).flatten(1)  # type: ignore[arg-type]
        # On a GPU that function has no deterministic backward pass, and a product has.
        for side in self.sides:
            units = torch.eye(rows.shape[2], dtype=rows.dtype, device=rows.device)
            rows = rows.movedim(2, -1) @ F.adaptive_avg_pool1d(units, side)
        return rows.flatten(1)

    def _mean_of_tiles(self, rows: Tensor) -> Tensor:
        """Its backward pass writes the map once, where that of pooling fills it first."""
        sums = rows.movedim(1, -1)
        for axis, side in enumerate(self.sides, 1):
            sums = sums.unflatten(axis, (side, -1)).sum(axis + 1)
        share = math.prod(self.sides) / math.prod(rows.shape[2:])
        return sums.movedim(-1, 1).flatten(1) * share
