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
        plan, self._state, rules = board.plan, board.state, board.plan.assignment.rules()
        self._name = plan.assignment.default.name
        # The last, since fine-tuning freezes the first.
        hidden = (ly for ly in reversed(plan.flow.called) if ly.name not in plan.output_layers)
        trained = (
            parameter
            for layer in hidden
            for parameter in layer.parameters()
            if isinstance(parameter, nn.Parameter) and parameter.requires_grad
        )
        idle = all(rule.transports or rule.freezes for rule in rules)
        self._weight = None if idle else next(trained, None)
        self._has_no_node = any(rule.transports for rule in rules)  # perhaps, above that weight
        self._watched = id(self._weight)
        self._beside_a_pass = self._excused = False

    def install(self) -> list[Any]:
        self._watched = id(self._weight)
        if self._weight is None or not self._weight.requires_grad:
            return []
        return [self._weight.register_hook(self._at_gradient)]

    def end_pass(self, output: Any) -> None:
        # Our nodes cannot report from inside a compiled backward pass.
        self._state.unwatched = torch.compiler.is_compiling()
        if self._state.unwatched or self._weight is None:
            return
        if self._watched != id(self._weight):  # a deep copy has no tensor's hooks
            self.install()
        self._beside_a_pass = True
        if self._state.paused or self._has_no_node:
            for tensor in tensors_in(output):
                if tensor.grad_fn:
                    tensor.register_hook(self._state.witness)

    def _at_gradient(self, gradient: Tensor) -> None:
        state = self._state
        seen, state.witnessed = state.witnessed, False
        if seen:
            self._beside_a_pass = self._excused = False
        elif state.open or state.paused or state.probing or state.driven or state.unwatched:
            return
        elif not self._is_a_penalty(gradient):
            raise RuntimeError(
                f"A gradient came from a pass that {self._name} did not see, so it is backprop's. "
                "A traced, scripted or exported copy of the model has no hooks, nor has a function "
                "of its weights. Call model(x); or if backprop is meant, use rule.paused()."
            )

    def _is_a_penalty(self, gradient: Tensor) -> bool:
        """One on the weights alone may have a backward pass of its own."""
        weight = self._weight
        assert weight is not None
        if (gradient * weight.detach() >= 0).all():  # it only shrinks them, as no data does
            return True
        # Any other kind is let through once between two of the rule's backward passes.
        follows_one = weight.grad is not None and bool(weight.grad.any())
        excused, self._excused = self._excused, True
        return not excused and (self._beside_a_pass or follows_one)
