"""One step of each recurrent cell, and PyTorch's cell modules opened to hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.layers.exposed import ExposedForward

State = tuple[Tensor, ...]  # the hidden state, and for an LSTM its cell
# From the input's projection, the hidden state's projection and the state, to the next state.
Step = Callable[[Tensor, Tensor, State], State]

_KERNELS = (torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell)


def _lstm(drive: Tensor, recurrent: Tensor, state: State) -> State:
    write, forget, candidate, read = (drive + recurrent).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell


def _gru(drive: Tensor, recurrent: Tensor, state: State) -> State:
    width = 2 * state[0].shape[-1]
    (gates, new), (past_gates, past) = drive.split(width, -1), recurrent.split(width, -1)
    reset, keep = (gates + past_gates).sigmoid().chunk(2, -1)
    candidate = (new + reset * past).tanh()
    return (candidate + keep * (state[0] - candidate),)


def _tanh(drive: Tensor, recurrent: Tensor, state: State) -> State:
    return (torch.tanh(drive + recurrent),)


def _relu(drive: Tensor, recurrent: Tensor, state: State) -> State:
    return (torch.relu(drive + recurrent),)


def step_of(module: Any) -> Step:
    if has_cell(module):
        return _lstm
    if isinstance(module, nn.GRU | nn.GRUCell):
        return _gru
    return _tanh if module.nonlinearity == "tanh" else _relu


def has_cell(module: nn.Module) -> bool:
    return isinstance(module, nn.LSTM | nn.LSTMCell)


class ExposedCell(ExposedForward):
    def __init__(self, name: str, module: nn.RNNCellBase) -> None:
        super().__init__(name, module)
        self.expose("weight_ih", "bias_ih").native = has_cell(module)
        self.expose("weight_hh", "bias_hh").native = has_cell(module)

    def forward(self, input: Tensor, hx: Tensor | State | None = None) -> Tensor | State:
        cell = self.module
        if hx is None:
            hx = (input.new_zeros(*input.shape[:-1], cell.hidden_size),) * (1 + has_cell(cell))
        state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
        drive, recurrent = self.projections["weight_ih"], self.projections["weight_hh"]
        state = step_of(cell)(drive(input), recurrent(state[0]), state)
        return state if has_cell(cell) else state[0]

    def in_place_of(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func not in _KERNELS or kwargs or not self.holds(args[2:]):
            return None
        return self.forward(args[0], args[1])
