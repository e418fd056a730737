"""How far the hidden layers' weights have moved from where the run began."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fa_runner.layers.adapted import Adapted
from fa_runner.streams import stream
from fa_runner.training.setup.assembly import Assembly

_MOST_UNITS = 64
_MOST_WEIGHTS = 256  # of one unit


class Movement:
    """Keeps a fixed sample of each weight. Make it before a checkpoint is loaded.

    A run that resumes builds its first weights again, so the sample need not be saved.
    """

    def __init__(self, parts: Assembly) -> None:
        self._weights = dict(_trained_hidden_weights(parts))
        self._start = {name: _sample(weight()) for name, weight in self._weights.items()}

    def by_layer(self) -> dict[str, float]:
        """The median unit's change, as a share of the larger of its first and its last length."""
        shares = {}
        for name, start in self._start.items():
            now = _sample(self._weights[name]())
            length = torch.maximum(start.norm(dim=1), now.norm(dim=1)).clamp(min=1e-30)
            shares[name] = float(((now - start).norm(dim=1) / length).median())
        return shares


def _trained_hidden_weights(parts: Assembly) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Each with a function that gives its present value. That of an adapted layer is W + sBA."""
    groups = (group for group in parts.optimizer.param_groups if group.get("lr_scale", 1))
    trained = {weight for group in groups for weight in group["params"]}
    for layer in parts.rule.plan.layers:
        weight = max(layer.weight_parameters(), key=Tensor.numel, default=None)
        if layer.name in parts.rule.plan.output_layers:
            continue
        if isinstance(layer, Adapted) and not trained.isdisjoint(layer.weight_parameters()):
            yield layer.name, partial(getattr, layer, "weight")
        elif weight is not None and weight in trained:
            yield layer.name, weight.detach


def _sample(weight: Tensor) -> Tensor:
    """Some units, each a row with some of its weights."""
    rows = torch.atleast_2d(weight.detach())
    generator = stream(0, "movement")
    units = torch.randperm(len(rows), generator=generator)[:_MOST_UNITS]
    places = torch.randperm(rows[0].numel(), generator=generator)[:_MOST_WEIGHTS]
    return rows[units].flatten(1)[:, places].double()
