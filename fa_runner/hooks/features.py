"""The gradient at the output layer's input, for `error_at=features`.

The rule projects eW to the taps, and the last block needs the same product from the output layer.
With a large vocabulary it is much of the step, so it is computed once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa_runner.hooks.state import PassState
from fa_runner.layers import calls
from fa_runner.layers.kinds import Linear


class FeatureGradient:
    def __init__(self, layer: Linear, state: PassState) -> None:
        self._layer = layer
        self._state = state
        self._latest: tuple[Tensor, Tensor] | None = None  # an error, and its product

    @property
    def matrix(self) -> Tensor:
        return self._layer.as_matrix(self._layer.weight.detach())[0]

    def install(self) -> list[Any]:
        return [calls.ForwardWrap(self._layer.module, self._call, innermost=True)]

    def of(self, error: Tensor) -> Tensor:
        """eW, which is kept until the backward pass comes to the output layer."""
        if self._latest and self._latest[0] is error:
            return self._latest[1]
        product = error @ self.matrix.to(error.dtype)
        if not torch.compiler.is_compiling():
            self._latest = error, product
        return product

    def take(self, error: Tensor) -> Tensor:
        product = self.of(error)
        self._latest = None
        return product

    def _call(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        inputs = calls.first_input(args, kwargs)
        is_training_pass = self._state.in_forward and self._state.active
        if torch.compiler.is_compiling() or not (is_training_pass and inputs.requires_grad):
            return forward(*args, **kwargs)
        self._latest = None
        output = calls.on_first_input(forward, inputs.detach(), args, kwargs)
        return _ToFeatures.apply(output, inputs, self)


class _ToFeatures(torch.autograd.Function):
    """Joins the layer's output to its real input, for which it was given a detached one."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, features: FeatureGradient) -> Tensor:
        ctx.features = features
        return calls.alias(output)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor, Tensor, None]:
        return error, ctx.features.take(error), None
