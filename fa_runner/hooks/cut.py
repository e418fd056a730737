"""A layer that no signal passes."""

from typing import Any

import torch
from torch import nn

from fa_runner.hooks.path import Board
from fa_runner.layers import calls
from fa_runner.layers.base import Layer


class Detacher:
    """Detaches a layer's input, so that δW is never computed."""

    def __init__(self, layer: Layer, board: Board) -> None:
        self.layer, self._state = layer, board.state

    def install(self) -> list[Any]:
        return [self.layer.module.register_forward_pre_hook(self._detach, with_kwargs=True)]

    def _detach(self, module: nn.Module, args: Any, kwargs: Any) -> calls.Arguments | None:
        if not torch.compiler.is_compiling():
            self._state.called[self.layer] += 1
        inputs = calls.first_input(args, kwargs)
        if not (inputs.requires_grad and self._state.active):
            return None
        return calls.with_first_input(args, kwargs, inputs.detach())


class Cut(Detacher):
    def __init__(self, layer: Layer, board: Board) -> None:
        super().__init__(layer, board)
        self._reads_data = layer in board.plan.first_layers

    def _detach(self, module: nn.Module, args: Any, kwargs: Any) -> calls.Arguments | None:
        detached = super()._detach(module, args, kwargs)
        if detached and self._reads_data and self._state.open:
            self._state.dropped += (calls.first_input(args, kwargs),)
        return detached
