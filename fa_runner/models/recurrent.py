"""Recurrent networks whose gates are plain linear layers, which every rule can reach."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fa_runner.models.sequences import as_steps, steps_and_features
from fa_runner.models.stack import Shape


class LSTMCell(nn.Module):
    """The gates read [x, h], and with `peepholes` also the cell's state (Gers et al. 2002)."""

    states = 2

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


class GRUCell(nn.Module):
    """The equations of `nn.GRUCell`."""

    states = 1

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.from_input, self.from_state = nn.Linear(inputs, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, inputs: Tensor, state: tuple[Tensor]) -> tuple[Tensor]:
        (hidden,), sizes = state, [2 * self.width, self.width]
        gates, candidate = self.from_input(inputs).split(sizes, -1)
        own_gates, own_candidate = self.from_state(hidden).split(sizes, -1)
        reset, keep = (gates + own_gates).sigmoid().chunk(2, -1)
        candidate = (candidate + reset * own_candidate).tanh()
        return (candidate + keep * (hidden - candidate),)


class Unrolled(nn.Module):
    """From (batch, steps, features) to the hidden state at every step."""

    def __init__(self, cell: LSTMCell | GRUCell) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, sequence: Tensor) -> Tensor:
        state = (sequence.new_zeros(len(sequence), self.cell.width),) * self.cell.states
        outputs = []
        for step in sequence.unbind(1):
            state = self.cell(step, state)
            outputs.append(state[0])
        return torch.stack(outputs, 1)


class Recurrent(nn.Module):
    """`kind` names the stack of layers, each of which `layer` builds from its input's width."""

    def __init__(
        self,
        kind: str,
        layer: Callable[[int], nn.Module],
        input_shape: Shape,
        outputs: int,
        vocabulary: int | None,
        per_position: bool,
        width: int,
        depth: int,
    ) -> None:
        super().__init__()
        _, features = steps_and_features(input_shape, vocabulary, f"model={kind}")
        self.kind, self.per_position = kind, per_position
        self.embed = nn.Embedding(vocabulary, width) if vocabulary else None
        widths = [width if vocabulary else features] + [width] * (depth - 1)
        self.add_module(kind, nn.Sequential(*map(layer, widths)))
        self.fc = nn.Linear(width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        steps = as_steps(inputs) if self.embed is None else self.embed(inputs)
        states = getattr(self, self.kind)(steps)
        return self.fc(states if self.per_position else states[:, -1])


def lstm(
    input_shape: Shape,
    outputs: int,
    *,
    vocabulary: int | None = None,
    per_position: bool = False,
    width: int = 128,
    depth: int = 1,
    peepholes: bool = False,
) -> nn.Module:
    """Reads tokens, an image row by row, or a sequence of the shape (steps, features)."""

    def layer(inputs: int) -> nn.Module:
        return Unrolled(LSTMCell(inputs, width, peepholes))

    return Recurrent("lstm", layer, input_shape, outputs, vocabulary, per_position, width, depth)


def gru(
    input_shape: Shape,
    outputs: int,
    *,
    vocabulary: int | None = None,
    per_position: bool = False,
    width: int = 128,
    depth: int = 1,
) -> nn.Module:
    """Reads what `lstm` reads."""

    def layer(inputs: int) -> nn.Module:
        return Unrolled(GRUCell(inputs, width))

    return Recurrent("gru", layer, input_shape, outputs, vocabulary, per_position, width, depth)
