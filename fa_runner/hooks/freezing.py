"""Holding still what a rule does not train: from the start, or after the rule's own epochs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from fa_runner.hooks.context import Context
from fa_runner.layers.calls import ForwardWrap
from fa_runner.torch_compat import BatchNorm


class Freezer:
    def __init__(self, context: Context) -> None:
        self._context = context
        plan = context.plan
        self._later: list[Tensor] = []
        self._norms: list[nn.Module] = []
        if (rule := plan.assignment.default).freezes_after is not None:
            served = (layer for layer in plan.layers if plan.assignment[layer.name] is rule)
            hidden = (layer for layer in served if layer.name not in plan.output_layers)
            self._later = [p for layer in hidden for p in layer.parameters() if p.requires_grad]
            modules = context.model.named_modules()
            self._norms = [
                m for n, m in modules if isinstance(m, BatchNorm) and plan.assignment[n] is rule
            ]
        for parameter in plan.frozen:
            parameter.grad = None

    def install(self) -> list[Any]:
        return [ForwardWrap(norm, partial(self._normalise, norm)) for norm in self._norms]

    def hold(self, frozen: bool) -> None:
        for parameter in self._context.plan.frozen:
            parameter.requires_grad_(not frozen)
        for weight in self._later:
            weight.requires_grad_(not (frozen and self._context.is_shallow))

    def _normalise(self, norm: nn.Module, forward: Callable[..., Any], /, *args: Any) -> Any:
        """A layer that has been frozen uses its running statistics, and leaves them alone."""
        training = norm.training
        norm.training = norm.training and not self._context.is_shallow
        try:
            return forward(*args)
        finally:
            norm.training = training
