"""Stopping the gradient from above at a tap, while a penalty on the tapped tensor gets through."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_runner.layers.calls import alias


class _Gate(torch.autograd.Function):
    """A node of our own, so that an in-place op downstream does not move the tap."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor | None) -> Tensor:
        ctx.spent = anchor is not None
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return alias(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if ctx.spent and gradient is not None:
            raise RuntimeError(
                "With update_in_forward the rule has freed a block's graph before the loss is "
                "known, so a penalty on its activation cannot reach it. Turn that option off."
            )
        return gradient, None


def gate(activity: Tensor) -> Tensor:
    return _Gate.apply(activity, None)


def spent_gate(activity: Tensor) -> Tensor:
    """For a tensor whose graph has been used and freed."""
    return _Gate.apply(activity.detach(), torch.zeros((), requires_grad=True))


class Gatekeeper:
    """For taps that no later port lets us detach: shuts the edges from above, one by one."""

    def __init__(self) -> None:
        self._gates: set[Any] = set()
        self._seen: set[Any] = set()

    def watch(self, gated: Tensor) -> None:
        self._gates.add(gated.grad_fn)

    def shut_from(self, tensor: Tensor) -> None:
        """No gradient of this tensor will pass a watched gate."""
        pending: list[Any] = [tensor.grad_fn] if self._gates and tensor.grad_fn else []
        while pending:
            node = pending.pop()
            if node in self._seen or node in self._gates:
                continue
            self._seen.add(node)
            sources = [source for source, _ in node.next_functions]
            if shut := [source in self._gates for source in sources]:
                if any(shut):
                    node.register_hook(partial(_without, shut))
                pending += filter(None, sources)

    def forget(self) -> None:
        self._gates.clear()
        self._seen.clear()


def _without(shut: list[bool], gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Any, ...]:
    return tuple(None if it else gradient for it, gradient in zip(shut, gradients, strict=True))
