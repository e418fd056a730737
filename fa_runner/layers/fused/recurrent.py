"""PyTorch's LSTM, GRU and RNN and their cells, written out so that hooks see every step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from fa_runner.layers.fused.unfuse import UnfusedForward

State = tuple[Tensor, ...]  # the hidden state, and for an LSTM its cell
# From the input's projection, the hidden state's projection and the state, to the next state.
Step = Callable[[Tensor, Tensor, State], State]

_CELL_KERNELS = (torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell)


def _lstm(drive: Tensor, recurrent: Tensor, state: State) -> State:
    write, forget, candidate, read = (drive + recurrent).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell


def _gru(drive: Tensor, recurrent: Tensor, state: State) -> State:
    width = 2 * state[0].shape[-1]
    (gates, new) = drive.split(width, -1)
    (past_gates, past) = recurrent.split(width, -1)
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


class UnfusedCell(UnfusedForward):
    def __init__(self, name: str, module: nn.RNNCellBase) -> None:
        super().__init__(name, module)
        self.add_projection("weight_ih", "bias_ih").native = has_cell(module)
        self.add_projection("weight_hh", "bias_hh").native = has_cell(module)

    def forward(self, input: Tensor, hx: Tensor | State | None = None) -> Tensor | State:
        cell = self.module
        if hx is None:
            hx = (input.new_zeros(*input.shape[:-1], cell.hidden_size),) * (1 + has_cell(cell))
        state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
        drive = self.projections["weight_ih"]
        recurrent = self.projections["weight_hh"]
        state = step_of(cell)(drive(input), recurrent(state[0]), state)
        return state if has_cell(cell) else state[0]

    def in_place_of(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func not in _CELL_KERNELS or kwargs or not self.holds(args[2:]):
            return None
        return self.forward(args[0], args[1])


_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class UnfusedRecurrence(UnfusedForward):
    def __init__(self, name: str, module: nn.RNNBase) -> None:
        super().__init__(name, module)
        directions = ["", "_reverse"] if module.bidirectional else [""]
        self._suffixes = [[f"l{i}{d}" for d in directions] for i in range(module.num_layers)]
        for suffix in (suffix for level in self._suffixes for suffix in level):
            self.add_projection(f"weight_ih_{suffix}", f"bias_ih_{suffix}").time_major = True
            self.add_projection(f"weight_hh_{suffix}", f"bias_hh_{suffix}").steps = _order(suffix)
            if module.proj_size:
                self.add_projection(f"weight_hr_{suffix}", None).steps = _order(suffix)
        for layer in self.layers:
            layer.native = has_cell(module)

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | State | None = None
    ) -> tuple[Tensor | PackedSequence, Tensor | State]:
        output, state = self._run(input, (hx,) if isinstance(hx, Tensor) else tuple(hx or ()))
        return output, state if has_cell(self.module) else state[0]

    def in_place_of(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func not in _KERNELS or kwargs:
            return None
        packed = isinstance(args[3], list | tuple)
        start = args[1 + packed]
        weights = args[2 + packed]
        if not self.holds(weights):
            return None
        start = (start,) if isinstance(start, Tensor) else tuple(start)
        output, state = (
            self._unroll(args[0], args[1].tolist(), start) if packed else self._run(args[0], start)
        )
        return output, *state

    def _run(
        self, input: Tensor | PackedSequence, start: State
    ) -> tuple[Tensor | PackedSequence, State]:
        if isinstance(input, PackedSequence):
            start = _reordered(start, input.sorted_indices)
            data, state = self._unroll(input.data, input.batch_sizes.tolist(), start)
            return PackedSequence(data, *input[1:]), _reordered(state, input.unsorted_indices)
        if input.ndim == 2:
            data, state = self._unroll(input, [1] * len(input), tuple(s[:, None] for s in start))
            return data, tuple(part[:, 0] for part in state)
        batch_first = self.module.batch_first
        steps = input.transpose(0, 1) if batch_first else input
        data, state = self._unroll(steps.flatten(0, 1), [steps.shape[1]] * len(steps), start)
        output = data.unflatten(0, steps.shape[:2])
        return output.transpose(0, 1) if batch_first else output, state

    def _unroll(self, data: Tensor, sizes: list[int], start: State) -> tuple[Tensor, State]:
        """Works on the packed layout: the rows of each step in turn, `sizes[t]` at step t."""
        network = self.module
        shape = (network.num_layers * len(self._suffixes[0]), sizes[0])
        widths = [network.proj_size or network.hidden_size, network.hidden_size]
        expected = [(*shape, width) for width in widths[: 1 + has_cell(network)]]
        start = start or tuple(data.new_zeros(size) for size in expected)
        if (given := [tuple(part.shape) for part in start]) != expected:
            raise RuntimeError(f"Expected a hidden state of size {expected}, got {given}.")
        finals: list[State] = []
        for depth, suffixes in enumerate(self._suffixes):
            if depth:
                data = F.dropout(data, network.dropout, network.training)
            outputs = []
            for suffix in suffixes:
                output, state = self._sweep(
                    suffix, data, sizes, tuple(s[len(finals)] for s in start)
                )
                outputs.append(output)
                finals.append(state)
            data = torch.cat(outputs, -1)
        return data, tuple(torch.stack(parts) for parts in zip(*finals, strict=True))

    def _sweep(
        self, suffix: str, data: Tensor, sizes: list[int], state: State
    ) -> tuple[Tensor, State]:
        order = _order(suffix)
        step = step_of(self.module)
        outputs = []
        recurrent = self.projections[f"weight_hh_{suffix}"]
        for drive in self.projections[f"weight_ih_{suffix}"](data).split(sizes)[::order]:
            active = len(drive)
            all_active = len(drive) == len(state[0])
            new = state if all_active else tuple(part[:active] for part in state)
            new = step(drive, recurrent(new[0]), new)
            if self.module.proj_size:
                new = self.projections[f"weight_hr_{suffix}"](new[0]), *new[1:]
            outputs.append(new[0])
            if not all_active:
                new = tuple(torch.cat([a, b[active:]]) for a, b in zip(new, state, strict=True))
            state = new
        return torch.cat(outputs[::order]), state


def _order(suffix: str) -> int:
    return -1 if suffix.endswith("_reverse") else 1


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(part.index_select(1, order) for part in state)
