"""An LSTM whose gates are one linear layer, so that one feedback matrix serves all four."""

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.models.stack import Shape


class LSTMCell(nn.Module):
    """The gates read [x, h], and with `peepholes` also the cell's state (Gers et al. 2002)."""

    def __init__(self, inputs: int, width: int, peepholes: bool = False) -> None:
        super().__init__()
        self.width = width
        self.gates = nn.Linear(inputs + width, 4 * width)
        with torch.no_grad():
            self.gates.bias[width : 2 * width] += 1  # remember by default
        self.peepholes = None
        if peepholes:
            self.peepholes = nn.ParameterList(torch.zeros(width) for _ in range(3))

    def forward(self, inputs: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        hidden, cell = state
        write, forget, candidate, read = self.gates(torch.cat([inputs, hidden], -1)).chunk(4, -1)
        if self.peepholes is not None:
            write, forget = write + self.peepholes[0] * cell, forget + self.peepholes[1] * cell
        cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        if self.peepholes is not None:
            read = read + self.peepholes[2] * cell
        return read.sigmoid() * cell.tanh(), cell


class Unrolled(nn.Module):
    """From (batch, steps, features) to the hidden state at every step."""

    def __init__(self, cell: LSTMCell) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, sequence: Tensor) -> Tensor:
        zeros = sequence.new_zeros(len(sequence), self.cell.width)
        state, outputs = (zeros, zeros), []
        for step in sequence.unbind(1):
            state = self.cell(step, state)
            outputs.append(state[0])
        return torch.stack(outputs, 1)


class RowReader(nn.Module):
    def __init__(
        self, features: int, width: int, depth: int, outputs: int, peepholes: bool
    ) -> None:
        super().__init__()
        cells = (LSTMCell(width if level else features, width, peepholes) for level in range(depth))
        self.lstm = nn.Sequential(*map(Unrolled, cells))
        self.fc = nn.Linear(width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.movedim(1, -1).flatten(2) if inputs.ndim == 4 else inputs
        return self.fc(self.lstm(rows)[:, -1])


def lstm(
    input_shape: Shape, outputs: int, *, width: int = 128, depth: int = 1, peepholes: bool = False
) -> nn.Module:
    """Reads an image row by row, or a sequence of the shape (steps, features)."""
    if len(input_shape) not in (2, 3):
        raise SetupError(
            f"An LSTM needs images or sequences, not inputs of shape {input_shape}. Use model=mlp."
        )
    features = input_shape[-1] * (input_shape[0] if len(input_shape) == 3 else 1)
    return RowReader(features, width, depth, outputs, peepholes)
