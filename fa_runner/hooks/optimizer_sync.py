"""Keeping what a rule learns (feedback, heads) in step with the user's optimizer."""

import functools
import warnings
import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fa_runner.errors import listing
from fa_runner.hooks.context import Context
from fa_runner.hooks.families.registry import Families
from fa_runner.ranks import average_over_ranks
from fa_runner.torch_compat import version

_STEPS_TO_DECAY = 10
_NEEDS_DECAY = (
    "KP's feedback approaches the weights only through a decay that both share. Give the optimizer "
    "the same weight_decay for model.parameters() and rule.parameters(), such as 1 under AdamW or "
    "3e-3 under SGD."
)


class OptimizerSync:
    """Makes the gradients of a rule's parameters final just before an optimizer steps.

    Whatever changed W's gradient since the backward pass (preconditioning, clipping, averaging
    over ranks) then reaches a Kolen-Pollack twin too. Without that, W and B never converge.
    """

    _watched: ClassVar["weakref.WeakSet[OptimizerSync]"] = weakref.WeakSet()
    _optimizer_hooks: ClassVar[list[Any]] = []

    def __init__(self, context: Context, families: Families) -> None:
        self._own = families.parameters()
        self._weights = list(context.model.parameters())
        self._twins = {f.name: f.layer.weight for f in families.links if f.layer}
        self._unsettled: set[str] = set()
        self._stepped: set[str] = set()
        self._unproven = set(self._own)
        self._weights_stepped = False
        self._context = context
        self._undecided = set(self._twins) & set(self._own)  # not yet seen to decay
        self._gaps: dict[str, tuple[int, float]] = {}  # their steps so far, and the first ‖W − B‖
        self._before: dict[Tensor, Tensor] = {}
        self._versions: tuple[int, dict[str, int]] | None = None

    def install(self) -> list[Any]:
        copying = [
            twin.register_post_accumulate_grad_hook(functools.partial(_copy_grad, self._own[name]))
            for name, twin in self._twins.items()
            if name in self._own and twin.requires_grad
        ]
        return [self, *copying]

    def remove(self) -> None:
        OptimizerSync._watched.discard(self)
        while self._optimizer_hooks and not self._watched:
            self._optimizer_hooks.pop().remove()

    @torch.compiler.disable
    def begin_pass(self) -> None:
        # Here and not in `install`, so that a deep copy is watched too.
        OptimizerSync._watched.add(self)
        if not self._optimizer_hooks:
            self._optimizer_hooks.append(register_optimizer_step_pre_hook(self._before_any_step))
            self._optimizer_hooks.append(register_optimizer_step_post_hook(self._after_any_step))
        if self._unproven:
            self._require_steps()
        for name in self._stepped:
            self._own[name].grad = None  # `model.zero_grad()` does not know of them
        self._stepped.clear()
        left = [p for p in self._own.values() if p.grad is not None]
        if left and all(weight.grad is None for weight in self._weights):
            for parameter in left:  # a GradScaler has skipped the step that would clear them
                if parameter.grad is not None and not parameter.grad.isfinite().all():
                    parameter.grad = None
        self._unsettled = set(self._own)

    @staticmethod
    def _before_any_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")

        def settle() -> Any:
            loss = closure() if closure else None  # it makes the passes of this step
            held = {id(p): group for group in optimizer.param_groups for p in group["params"]}
            for sync in list(OptimizerSync._watched):
                sync._before_step(held)
            return loss

        return (args[:1], {**kwargs, "closure": settle}) if closure else settle()

    @staticmethod
    @torch.no_grad()
    def _after_any_step(*_: Any) -> None:
        """A user's optimizer knows no `lr_scale`, so its step is scaled afterwards."""
        for sync in OptimizerSync._watched:
            while sync._before:
                parameter, before = sync._before.popitem()
                parameter.copy_(before.lerp_(parameter, sync._context.lr_scales[parameter]))

    def _before_step(self, held: dict[int, dict[str, Any]]) -> None:
        promises = self._context.promises
        if self._undecided and not promises.checks_decay:
            self._require_decay(held)
        scaled = () if promises.applies_lr_scales else self._context.lr_scales
        self._before = {p: p.detach().clone() for p in scaled if id(p) in held}
        self._weights_stepped |= any(id(weight) in held for weight in self._weights)
        for name, parameter in self._own.items():
            twin = self._twins.get(name)
            if name in self._unsettled and (id(parameter) in held or id(twin) in held):
                self._unsettled.remove(name)
                if twin is not None:
                    _copy_grad(parameter, twin)
                elif parameter.grad is not None:
                    average_over_ranks(parameter.grad)
            if id(parameter) in held:
                self._stepped.add(name)
                self._unproven.discard(name)

    def _require_decay(self, held: dict[int, dict[str, Any]]) -> None:
        """Raises if KP has no decay. One that is applied by hand shows only after some steps."""
        for name in [name for name in self._undecided if id(self._own[name]) in held]:
            pair = self._own[name], self._twins[name]
            decays = {held[id(p)].get("weight_decay", 0) for p in pair if id(p) in held}
            if len(decays) > 1:
                raise RuntimeError(f"B and W of '{name}' have different decays. {_NEEDS_DECAY}")
            steps, first = self._gaps.get(name, (0, 0.0))
            if any(decays) or pair[0].is_meta:
                self._undecided.remove(name)
            elif steps < _STEPS_TO_DECAY:
                if not self._gaps:
                    warnings.warn(f"The optimizer has no decay. {_NEEDS_DECAY}", stacklevel=2)
                self._gaps[name] = steps + 1, first if steps else _gap(*pair)
            elif _gap(*pair) > (1 - 1e-6) * first > 0:
                raise RuntimeError(f"B has come no closer to W at '{name}'. {_NEEDS_DECAY}")
            else:
                self._undecided.remove(name)

    def _require_steps(self) -> None:
        """Raises if the weights have been updated and the rule's parameters have not."""
        weights = sum(map(version, self._weights))
        own = {name: version(parameter) for name, parameter in self._own.items()}
        if self._versions is not None:
            self._unproven -= {n for n, seen in self._versions[1].items() if own[n] != seen}
            idle = [n for n, p in self._own.items() if p.grad is not None and n in self._unproven]
            if idle and (self._weights_stepped or weights != self._versions[0]):
                raise RuntimeError(
                    f"The weights were updated, but not what the rule learns at {listing(idle)}. "
                    "Give the optimizer [*model.parameters(), *rule.parameters()]."
                )
        self._versions = (weights, own)
        self._weights_stepped = False


@torch.no_grad()
def _gap(matrix: Tensor, weight: Tensor) -> float:
    return float((matrix - weight).double().norm())


def _copy_grad(matrix: Tensor, weight: Tensor) -> None:
    if weight.grad is not None:
        matrix.grad = torch.empty_like(matrix).copy_(weight.grad)
