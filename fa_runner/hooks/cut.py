"""A layer that no signal passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa_runner.hooks.path import Board
from fa_runner.layers import calls
from fa_runner.layers.base import Layer
from fa_runner.layers.scope import Visit


class Detacher:
    """Runs a layer on a detached input, so that δW is never computed."""

    def __init__(self, layer: Layer, board: Board) -> None:
        self.layer, self._state = layer, board.state

    def install(self) -> list[Any]:
        return [Visit(self.layer.module, self._call, innermost=True)]

    def _call(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def _live_input(self, args: Any, kwargs: Any) -> Tensor | None:
        """The input, if it has to be detached."""
        if not torch.compiler.is_compiling():
            self._state.called[self.layer] += 1
        inputs = calls.first_input(args, kwargs)
        return inputs if inputs.requires_grad and self._state.active else None


class Cut(Detacher):
    def __init__(self, layer: Layer, board: Board) -> None:
        super().__init__(layer, board)
        self._reads_data = layer in board.plan.first_layers
        self._has_no_signal = all(rule.freezes for rule in board.plan.assignment.rules())

    def _call(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if (inputs := self._live_input(args, kwargs)) is None:
            return forward(*args, **kwargs)
        if not self._has_no_signal:
            self._state.require_whole_model("Layer", self.layer.name)
        if self._reads_data and self._state.open:
            self._state.dropped += (inputs,)
        return calls.on_first_input(forward, inputs.detach(), args, kwargs)
