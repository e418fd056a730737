"""Noticing a gradient that did not come from a pass which the rule saw.

A traced, exported or captured copy of the model shares its weights and has none of its hooks. So
one hidden weight keeps watch, whatever the cause may be: the rule's own autograd nodes must have
run before its gradient arrives.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.hooks.path import Board
from fa_runner.layers.calls import tensors_in


class Witness:
    def __init__(self, board: Board) -> None:
        plan, self._state = board.plan, board.state
        self._name = plan.assignment.default.name
        hidden = (layer for layer in plan.flow.called if layer.name not in plan.output_layers)
        trained = (
            parameter
            for layer in hidden
            for parameter in layer.parameters()
            if isinstance(parameter, nn.Parameter) and parameter.requires_grad
        )
        idle = all(rule.transports or rule.freezes for rule in plan.assignment.rules())
        self._weight = None if idle else next(trained, None)
        self._compiled = self._follows_pass = False

    def install(self) -> list[Any]:
        return [] if self._weight is None else [self._weight.register_hook(self._at_gradient)]

    def end_pass(self, output: Any) -> None:
        # Our nodes cannot report from inside a compiled backward pass.
        self._state.pending, self._compiled = True, torch.compiler.is_compiling()
        if self._state.paused and not self._compiled:
            for tensor in tensors_in(output):
                if tensor.grad_fn:
                    tensor.register_hook(self._state.witness)

    def _at_gradient(self, gradient: Tensor) -> None:
        state = self._state
        seen, state.witnessed = state.witnessed, False
        if state.open or state.paused or state.probing or state.driven or self._compiled:
            return
        if seen:
            state.pending, self._follows_pass = False, True
        elif not self._is_beside_a_pass():
            raise RuntimeError(
                f"A gradient came from a pass that {self._name} did not see, so it is backprop's. "
                "A traced, scripted or exported copy of the model has no hooks, nor has a function "
                "of its weights. Call model(x); or if backprop is meant, use rule.paused()."
            )

    def _is_beside_a_pass(self) -> bool:
        """A penalty on the weights may have one backward pass of its own, before or after ours."""
        before, self._state.pending = self._state.pending, False
        after, self._follows_pass = self._follows_pass, False
        assert self._weight is not None
        return before or (after and self._weight.grad is not None and bool(self._weight.grad.any()))
