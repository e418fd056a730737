"""Keeping learned feedback in step with the user's optimizer."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fa_runner.errors import listing
from fa_runner.ranks import average_over_ranks
from fa_runner.rules.feedback import Feedback

_WATCHED: "weakref.WeakSet[LearnedFeedback]" = weakref.WeakSet()


class LearnedFeedback:
    """B's gradient is settled just before an optimizer steps.

    Whatever changed W's gradient since the backward pass (preconditioning, clipping, averaging
    over ranks) then reaches a Kolen-Pollack twin too. Without that, W and B never converge.
    """

    def __init__(self, feedback: list[Feedback], weights: list[Tensor]) -> None:
        self.feedback, self._weights = feedback, weights
        self._unsettled: set[str] = set()
        self._stepped: set[str] = set()
        self._unproven = {link.name for link in feedback}
        self._weights_stepped = False
        self._versions: tuple[int, dict[str, int]] | None = None

    def install(self) -> list[Any]:
        return [
            link.layer.weight.register_post_accumulate_grad_hook(
                functools.partial(_copy_grad, link)
            )
            for link in self.feedback
            if link.layer and link.layer.weight.requires_grad
        ]

    @torch.compiler.disable
    def begin_pass(self) -> None:
        _watch_optimizers()
        _WATCHED.add(self)
        if self._unproven:
            self._require_steps()
        for link in self.feedback:
            # `model.zero_grad()` does not know of B.
            if link.name in self._stepped:
                link.matrix.grad = None
        self._stepped.clear()
        self._unsettled = {link.name for link in self.feedback}

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        self._weights_stepped |= any(id(weight) in held for weight in self._weights)
        for link in self.feedback:
            holds_matrix = id(link.matrix) in held
            holds_twin = link.layer is not None and id(link.layer.weight) in held
            if link.name in self._unsettled and (holds_matrix or holds_twin):
                self._unsettled.remove(link.name)
                if link.layer:
                    _copy_grad(link, link.layer.weight)
                elif link.matrix.grad is not None:
                    average_over_ranks(link.matrix.grad)
            if holds_matrix:
                self._stepped.add(link.name)
                self._unproven.discard(link.name)

    def _require_steps(self) -> None:
        """Version counters show updates that were made by hand, with no optimizer."""
        weights = sum(weight._version for weight in self._weights)
        matrices = {link.name: link.matrix._version for link in self.feedback}
        if self._versions is not None:
            self._unproven -= {n for n, seen in self._versions[1].items() if matrices[n] != seen}
            waiting = [f.name for f in self.feedback if f.matrix.grad is not None]
            idle = [name for name in waiting if name in self._unproven]
            if idle and (self._weights_stepped or weights != self._versions[0]):
                raise RuntimeError(
                    f"The weights were updated, but not the learned feedback of {listing(idle)}. "
                    "Give the optimizer [*model.parameters(), *rule.parameters()]."
                )
        self._versions, self._weights_stepped = (weights, matrices), False


def _copy_grad(link: Feedback, weight: Tensor) -> None:
    if weight.grad is not None:
        link.matrix.grad = torch.empty_like(link.matrix).copy_(weight.grad)


@functools.cache
def _watch_optimizers() -> None:
    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for learned in list(_WATCHED):
            learned.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
