"""Seeing each layer's input and δ without changing them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.layers.base import Layer
from fa_runner.layers.calls import alias, first_input

Listener = Callable[[Tensor], object]


class _Watch(torch.autograd.Function):
    """Unlike a tensor hook, this survives an in-place op on the output."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, listener: Listener) -> Tensor:
        ctx.listener = listener
        return alias(output)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor, None, None]:
        ctx.listener(delta)
        return delta, None, None


class Watcher:
    """Calls `on_call(layer, inputs, output)` at each call; what that returns is later given δ.

    Asking autograd for the gradient of `anchor` delivers every δ and computes no weight gradient.
    """

    def __init__(
        self, layers: list[Layer], on_call: Callable[[Layer, Tensor, Tensor], Listener | None]
    ) -> None:
        self.anchor = torch.zeros((), requires_grad=True)
        self._on_call = on_call
        self._layers = {layer.module: layer for layer in layers}
        self._handles = [
            module.register_forward_hook(self._hook, prepend=True, with_kwargs=True)
            for module in self._layers
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @torch.compiler.disable
    def _hook(self, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        inputs = first_input(args, kwargs).detach()
        listener = self._on_call(self._layers[module], inputs, output)
        return output if listener is None else _Watch.apply(output, self.anchor, listener)
