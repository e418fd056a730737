"""The hooks that send δ to a layer's input through B.

The input is detached before the layer runs, so the native kernel gives the output and the
weight's gradient, and δW is never computed.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.hooks.passes import PassState
from fa_runner.layers import calls
from fa_runner.layers.base import Layer
from fa_runner.rules.base import LayerwiseRule
from fa_runner.rules.feedback import Feedback


class _ThroughFeedback(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, path: "LayerwisePath") -> Tensor:
        ctx.path, ctx.shape = path, inputs.shape
        return calls.alias(output)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor, Tensor, None]:
        layer, shape = ctx.path.layer, ctx.shape
        signal = ctx.path.feedback.send(delta, lambda d, b: layer.input_gradient(d, shape, b))
        return delta, signal, None


class Cut:
    """Detaches a layer's input: no signal passes the layer."""

    def __init__(self, layer: Layer, state: PassState) -> None:
        self.layer, self._state = layer, state
        self.was_called = False

    def install(self) -> list[Any]:
        return [self.layer.module.register_forward_pre_hook(self._detach, with_kwargs=True)]

    def _detach(self, module: nn.Module, args: Any, kwargs: Any) -> calls.Arguments | None:
        if not torch.compiler.is_compiling():
            self.was_called = True
        inputs = calls.first_input(args, kwargs)
        if not (self._state.active and inputs.requires_grad):
            return None
        return calls.with_first_input(args, kwargs, inputs.detach())


class LayerwisePath(Cut):
    def __init__(
        self, layer: Layer, state: PassState, rule: LayerwiseRule, feedback: Feedback
    ) -> None:
        super().__init__(layer, state)
        self.rule, self.feedback = rule, feedback
        self._inputs: Tensor | None = None
        self._detached: Tensor | None = None

    def install(self) -> list[Any]:
        return [
            *super().install(),
            self.layer.module.register_forward_hook(self._join, prepend=True),
        ]

    def refresh(self) -> None:
        weight = self.layer.weight.detach()
        with torch.no_grad():
            self.rule.refresh(self.feedback.matrix.detach(), weight, self.feedback)
            if "mask" in self.feedback.state:
                self.feedback.matrix.data.mul_(self.feedback.state["mask"])

    def _detach(self, module: nn.Module, args: Any, kwargs: Any) -> calls.Arguments | None:
        detached = super()._detach(module, args, kwargs)
        self._inputs = None if detached is None else calls.first_input(args, kwargs)
        self._detached = None if detached is None else calls.first_input(*detached)
        # A part of the model that is called on its own has missed the start of the pass.
        if self._state.active and not self._state.open and not calls.in_backward():
            if self.rule.learns_feedback:
                raise RuntimeError(f"{self.rule.name} can learn only in a call of the whole model.")
            self.feedback.follow(self.layer.weight)
            self.refresh()
        return detached

    def _join(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        inputs, detached = self._inputs, self._detached
        self._inputs = self._detached = None
        if inputs is None:
            return output
        if args and args[0] is not detached:
            raise RuntimeError(
                f"A hook changes the input of '{self.layer.name}' where the rule cannot see it. "
                "Register that hook before attaching the rule."
            )
        return _ThroughFeedback.apply(output, inputs, self)
