import math
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.rules.local import Local
from fa_runner.rules.tap_rule import CONVOLUTIONS, Site, Visit

_LEAST_LENGTH = 1e-8


class PredSim(Local):
    """Nøkland and Eidnes 2019: h receives the gradient of 0.01 · pred + 0.99 · sim.

    pred is `local`'s loss. sim is the mean of (S(g(h)) − S(t))², where g is a second head and S
    gives the correlations between rows.
    """

    name = "predsim"

    def __init__(
        self, *, sim_share: Annotated[float, Field(ge=0, le=1)] = 0.99, **options: Any
    ) -> None:
        super().__init__(**options)
        if self.fixed_head:
            raise SetupError("predsim has no fixed_head. Leave that option out, or use local.")
        self.sim_share = sim_share

    def head(self, site: Site) -> nn.Module:
        if site.outputs == 1:
            raise SetupError(
                "predsim correlates rows of targets, so it needs two outputs or more. "
                "Give the model an output for each class, or use local."
            )
        width, *sides = site.shape
        sim: nn.Module = nn.Linear(width, width, bias=False)
        if sides:
            sim = CONVOLUTIONS[len(sides) - 1](width, width, 3, padding=1, bias=False)
        return nn.ModuleDict({"pred": super().head(site), "sim": sim})

    def objective(self, visit: Visit) -> Tensor:
        features = visit.head["sim"](visit.activity)
        targets = visit.batch.targets
        assert targets is not None
        # A map of one position has no deviation, and is a vector already.
        has_positions = math.prod(features.shape[2:]) > 1
        features = features.flatten(2).std(2) if has_positions else features.flatten(1)
        weights = visit.batch.weights
        shares = features.new_ones(len(features), 1)
        # A pair of rows counts as the product of their weights.
        if isinstance(weights, Tensor) and len(weights):
            sizes = weights.flatten(1).abs().to(features.dtype)
            shares = sizes / sizes.max().clamp(min=torch.finfo(sizes.dtype).tiny)
        gap = _gram_distance(*(_unit_rows(rows) * shares.sqrt() for rows in (features, targets)))
        sim = gap / shares.sum().clamp(min=1) ** 2
        pred = visit.task_loss(visit.head["pred"](visit.activity))
        return (1 - self.sim_share) * pred + self.sim_share * sim


def _unit_rows(rows: Tensor) -> Tensor:
    """A constant row, as of a step without spikes, has no correlation and gets no gradient."""
    centred = rows - rows.mean(1, keepdim=True)
    varies = centred.detach().norm(dim=1, keepdim=True) > _LEAST_LENGTH
    return nn.functional.normalize(centred, eps=_LEAST_LENGTH) * varies


def _gram_distance(a: Tensor, t: Tensor) -> Tensor:
    """‖aaᵀ − ttᵀ‖². The positions of a batch of sequences are too many for the first form."""
    if len(a) <= a.shape[1]:
        return (a @ a.T - t @ t.T).square().sum()
    return (a.T @ a).square().sum() - 2 * (a.T @ t).square().sum() + (t.T @ t).square().sum()
