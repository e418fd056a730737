"""Stopping the gradient from above at a tap, while a penalty on the tapped tensor gets through.

In `h2 = relu(h + block(h))`, with a tap at h, the sum would carry h2's signal on to h. Detaching h
stops that, but also loses a penalty on h or on `pool(h)`. So h stays in the graph, and only the
edge from the sum is shut.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_runner.layers.calls import alias
from fa_runner.torch_compat import serial_number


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
    def __init__(self) -> None:
        self.is_watching = False
        self._gates: dict[str, Any] = {}  # each tap's latest
        self._behind: set[Any] = set()  # the gates, and the nodes that read nothing else
        self._seen: set[Any] = set()

    def watch(self, tap: str, gated: Tensor) -> None:
        self._gates[tap] = gated.grad_fn
        self._behind.add(gated.grad_fn)
        self.is_watching = True

    def release(self, tap: str) -> None:
        """The tap's tensor has been detached on its only way on."""
        if self.is_watching and not torch.compiler.is_compiling():
            self._behind.discard(self._gates.pop(tap, None))
            self.is_watching = bool(self._behind)

    def watches(self, tap: str) -> bool:
        return tap in self._gates

    @torch.compiler.disable
    def shut_from(self, tensor: Tensor) -> bool:
        """No gradient of this tensor will pass a gate. False if no weight lies in between."""
        behind, sources = self._behind, self._new_nodes(tensor.grad_fn)
        for node in sorted(sources, key=serial_number):
            shut = [source in behind for source in sources[node]]
            if any(shut):
                if shut.count(False) == sources[node].count(None):
                    behind.add(node)
                else:
                    node.register_hook(partial(_without, shut))
        return tensor.grad_fn not in behind

    def leave_open(self, tensor: Tensor) -> None:
        """Its node is the one that hands the taps their signals."""
        if self.is_watching and not torch.compiler.is_compiling():
            self._seen.add(tensor.grad_fn)

    def forget(self) -> None:
        if self.is_watching:
            self.is_watching, self._gates, self._behind, self._seen = False, {}, set(), set()

    def _new_nodes(self, start: Any) -> dict[Any, list[Any]]:
        """With their sources."""
        sources, pending = {}, [start]
        while pending:
            node = pending.pop()
            if node is None or node in self._seen or node in self._behind:
                continue
            self._seen.add(node)
            if edges := node.next_functions:
                sources[node] = [source for source, _ in edges]
                pending += sources[node]
        return sources


def _without(shut: list[bool], gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Any, ...]:
    return tuple(None if it else gradient for it, gradient in zip(shut, gradients, strict=True))
