"""`nn.LSTM` and `nn.LSTMCell`, unrolled so that hooks see every step."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from fa_runner.layers.exposed import ExposedForward

State = tuple[Tensor, Tensor]


def _advance(gates: Tensor, cell: Tensor) -> State:
    write, forget, candidate, read = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell


class ExposedLSTMCell(ExposedForward):
    def __init__(self, name: str, module: nn.LSTMCell) -> None:
        super().__init__(name, module)
        self.expose("weight_ih", "bias_ih")
        self.expose("weight_hh", "bias_hh")

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        hidden, cell = hx or (input.new_zeros(*input.shape[:-1], self.module.hidden_size),) * 2
        gates = self.projections["weight_ih"](input) + self.projections["weight_hh"](hidden)
        return _advance(gates, cell)


class ExposedLSTM(ExposedForward):
    def __init__(self, name: str, module: nn.LSTM) -> None:
        super().__init__(name, module)
        directions = ["", "_reverse"] if module.bidirectional else [""]
        self._suffixes = [[f"l{i}{d}" for d in directions] for i in range(module.num_layers)]
        for suffix in (suffix for level in self._suffixes for suffix in level):
            self.expose(f"weight_ih_{suffix}", f"bias_ih_{suffix}")
            self.expose(f"weight_hh_{suffix}", f"bias_hh_{suffix}")
            if module.proj_size:
                self.expose(f"weight_hr_{suffix}", None)

    def forward(
        self, input: Tensor | PackedSequence, hx: State | None = None
    ) -> tuple[Tensor | PackedSequence, State]:
        lstm = self.module
        if isinstance(input, PackedSequence):
            start = None if hx is None else lstm.permute_hidden(hx, input.sorted_indices)
            data, state = self._unroll(input.data, input.batch_sizes.tolist(), start)
            packed = PackedSequence(data, *input[1:])
            return packed, lstm.permute_hidden(state, input.unsorted_indices)
        if input.ndim == 2:
            start = None if hx is None else (hx[0][:, None], hx[1][:, None])
            data, (hidden, cell) = self._unroll(input, [1] * len(input), start)
            return data, (hidden[:, 0], cell[:, 0])
        steps = input.transpose(0, 1) if lstm.batch_first else input
        data, state = self._unroll(steps.flatten(0, 1), [steps.shape[1]] * len(steps), hx)
        output = data.unflatten(0, steps.shape[:2])
        return output.transpose(0, 1) if lstm.batch_first else output, state

    def _unroll(self, data: Tensor, sizes: list[int], start: State | None) -> tuple[Tensor, State]:
        """Works on the packed layout: the rows of each step in turn, `sizes[t]` at step t."""
        lstm = self.module
        if start is None:
            shape = (lstm.num_layers * len(self._suffixes[0]), sizes[0])
            hidden = data.new_zeros(*shape, lstm.proj_size or lstm.hidden_size)
            start = hidden, data.new_zeros(*shape, lstm.hidden_size)
        finals: list[State] = []
        for depth, suffixes in enumerate(self._suffixes):
            if depth:
                data = F.dropout(data, lstm.dropout, lstm.training)
            outputs = []
            for suffix in suffixes:
                state = start[0][len(finals)], start[1][len(finals)]
                output, state = self._sweep(suffix, data, sizes, state)
                outputs.append(output)
                finals.append(state)
            data = torch.cat(outputs, -1)
        return data, (torch.stack([h for h, _ in finals]), torch.stack([c for _, c in finals]))

    def _sweep(
        self, suffix: str, data: Tensor, sizes: list[int], state: State
    ) -> tuple[Tensor, State]:
        order = -1 if suffix.endswith("_reverse") else 1
        hidden, cell = state
        outputs = []
        for drive in self.projections[f"weight_ih_{suffix}"](data).split(sizes)[::order]:
            active = len(drive)
            gates = drive + self.projections[f"weight_hh_{suffix}"](hidden[:active])
            new_hidden, new_cell = _advance(gates, cell[:active])
            if self.module.proj_size:
                new_hidden = self.projections[f"weight_hr_{suffix}"](new_hidden)
            outputs.append(new_hidden)
            if active < len(hidden):
                new_hidden = torch.cat([new_hidden, hidden[active:]])
                new_cell = torch.cat([new_cell, cell[active:]])
            hidden, cell = new_hidden, new_cell
        return torch.cat(outputs[::order]), (hidden, cell)
