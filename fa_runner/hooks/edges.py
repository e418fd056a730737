"""Blocking single edges of autograd's graph, so that the true gradient stops at a tap.

In `h2 = relu(h + block(h))`, with a tap at h, the sum would carry h2's signal on to h. Detaching h
stops that, but also loses a penalty on h or on `pool(h)`. So h stays in the graph, behind a
boundary node. When the pass reaches the next tap, each edge that leads from weighted code back to
that node is blocked. A penalty has edges of its own, which stay open.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_runner.layers.calls import alias
from fa_runner.torch_compat import serial_number


class _Boundary(torch.autograd.Function):
    """An identity node behind a tap, which stays there even if an in-place operation follows."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor | None) -> Tensor:
        ctx.freed = anchor is not None
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return alias(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if ctx.freed and gradient is not None:
            raise RuntimeError(
                "With update_in_forward the rule has freed a block's graph before the loss is "
                "known, so a penalty on its activation cannot reach it. Turn that option off."
            )
        return gradient, None


def boundary(activity: Tensor) -> Tensor:
    return _Boundary.apply(activity, None)


def freed_boundary(activity: Tensor) -> Tensor:
    """For a tensor whose graph has been used and freed."""
    return _Boundary.apply(activity.detach(), torch.zeros((), requires_grad=True))


class EdgeBlocker:
    """Keeps the boundaries of one pass."""

    def __init__(self) -> None:
        self.is_watching = False
        self._boundaries: dict[str, Any] = {}  # each tap's latest
        self._behind: set[Any] = set()  # the boundaries, and the nodes that read nothing else
        self._seen: set[Any] = set()

    def watch(self, tap: str, marked: Tensor) -> None:
        self._boundaries[tap] = marked.grad_fn
        self._behind.add(marked.grad_fn)
        self.is_watching = True

    def release(self, tap: str) -> None:
        """Forgets a tap whose tensor has been detached, since nothing is left to block."""
        if self.is_watching and not torch.compiler.is_compiling():
            self._behind.discard(self._boundaries.pop(tap, None))
            self.is_watching = bool(self._behind)

    def watches(self, tap: str) -> bool:
        return tap in self._boundaries

    @torch.compiler.disable
    def block_from(self, tensor: Tensor) -> bool:
        """Blocks its gradient at the boundaries below it. False if no weight lies between."""
        behind = self._behind
        sources = self._new_nodes(tensor.grad_fn)
        for node in sorted(sources, key=serial_number):
            blocked = [source in behind for source in sources[node]]
            if any(blocked):
                if blocked.count(False) == sources[node].count(None):
                    behind.add(node)
                else:
                    node.register_hook(partial(_without, blocked))
        return tensor.grad_fn not in behind

    def leave_open(self, tensor: Tensor) -> None:
        """For the node that hands the taps their signals, whose edges must stay open."""
        if self.is_watching and not torch.compiler.is_compiling():
            self._seen.add(tensor.grad_fn)

    def forget(self) -> None:
        if self.is_watching:
            self.is_watching = False
            self._boundaries = {}
            self._behind = set()
            self._seen = set()

    def _new_nodes(self, start: Any) -> dict[Any, list[Any]]:
        """The nodes below `start` that no earlier call has met, each with those that it reads."""
        sources = {}
        pending = [start]
        while pending:
            node = pending.pop()
            if node is None or node in self._seen or node in self._behind:
                continue
            self._seen.add(node)
            if edges := node.next_functions:
                sources[node] = [source for source, _ in edges]
                pending += sources[node]
        return sources


def _without(blocked: list[bool], gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Any, ...]:
    return tuple(None if it else gradient for it, gradient in zip(blocked, gradients, strict=True))
