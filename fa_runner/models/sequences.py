"""A causal transformer, and recurrent networks whose gates are plain linear layers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.errors import SetupError, require_choice
from fa_runner.models.sequential import Shape
from fa_runner.options import Count, Depth, Fraction


def steps_and_features(shape: Shape, vocabulary: int | None, who: str) -> tuple[int, int]:
    """An image is read row by row. A token counts as one feature."""
    if vocabulary and len(shape) == 1:
        return shape[0], 1
    if vocabulary or len(shape) not in (2, 3):
        raise SetupError(
            f"{who} needs text, images or sequences, not inputs of shape {shape}. Use model=mlp."
        )
    return shape[-2], shape[-1] * (shape[0] if len(shape) == 3 else 1)


def as_steps(inputs: Tensor) -> Tensor:
    return inputs.movedim(1, -1).flatten(2) if inputs.ndim == 4 else inputs


def at_last(states: Tensor, mask: Tensor | None) -> Tensor:
    """Padding comes after the real positions, so a causal model's state there has not seen it."""
    if mask is None:
        return states[:, -1]
    return states[torch.arange(len(mask), device=mask.device), mask.sum(1) - 1]


class Embedding(nn.Module):
    def __init__(self, content: nn.Module, steps: int, width: int) -> None:
        super().__init__()
        self.content = content
        self.positions = nn.Embedding(steps, width)

    def forward(self, inputs: Tensor) -> Tensor:
        steps = inputs.shape[1]
        most = self.positions.num_embeddings
        if steps > most:
            raise ValueError(f"The model reads at most {most} positions, not {steps}.")
        return self.content(inputs) + self.positions(torch.arange(steps, device=inputs.device))


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, inputs: Tensor) -> Tensor:
        parts = self.qkv(inputs).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = parts.unbind()
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.down(self.up(inputs).relu())


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, width: int, dropout: float, norm_first: bool) -> None:
        super().__init__()
        self.branch = branch
        self.drop = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)
        self.norm_first = norm_first

    def forward(self, inputs: Tensor) -> Tensor:
        if self.norm_first:
            return inputs + self.drop(self.branch(self.norm(inputs)))
        return self.norm(inputs + self.drop(self.branch(inputs)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, norm_first: bool) -> None:
        super().__init__()
        self.attention = Residual(CausalAttention(width, heads), width, dropout, norm_first)
        self.mlp = Residual(FeedForward(width), width, dropout, norm_first)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.mlp(self.attention(inputs))


class CausalTransformer(nn.Module):
    def __init__(
        self, embed: Embedding, blocks: list[Block], norm: nn.Module, fc: nn.Linear, each: bool
    ) -> None:
        super().__init__()
        self.embed = embed
        self.blocks = nn.Sequential(*blocks)
        self.norm = norm
        self.fc = fc
        self.per_position = each

    def forward(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        states = self.norm(self.blocks(self.embed(as_steps(inputs))))
        return self.fc(states if self.per_position else at_last(states, attention_mask))


def transformer(
    input_shape: Shape,
    outputs: int,
    *,
    vocabulary: int | None = None,
    per_position: bool = False,
    width: Count = 64,
    depth: Depth = 2,
    heads: Count = 4,
    norm: str = "post",
    dropout: Fraction = 0.0,
) -> nn.Module:
    """`norm` comes before each branch ("pre"), or after its sum with the skip ("post")."""
    require_choice("model.norm", norm, ("pre", "post"))
    if width % heads:
        raise SetupError(f"model.heads={heads} must divide model.width={width}.")
    steps, features = steps_and_features(input_shape, vocabulary, "A transformer")
    content = nn.Embedding(vocabulary, width) if vocabulary else nn.Linear(features, width)
    return CausalTransformer(
        Embedding(content, steps, width),
        [Block(width, heads, dropout, norm == "pre") for _ in range(depth)],
        nn.LayerNorm(width) if norm == "pre" else nn.Identity(),
        nn.Linear(width, outputs),
        per_position,
    )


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
            write = write + self.peepholes[0] * cell
            forget = forget + self.peepholes[1] * cell
        cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        if self.peepholes is not None:
            read = read + self.peepholes[2] * cell
        return read.sigmoid() * cell.tanh(), cell

    def candidate(self) -> tuple[Tensor, list[Tensor]]:
        """The candidate's weights on the input, and its biases."""
        rows = slice(2 * self.width, 3 * self.width)
        return self.gates.weight[rows, : -self.width], [self.gates.bias[rows]]


class GRUCell(nn.Module):
    """The equations of `nn.GRUCell`."""

    states = 1

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.from_input = nn.Linear(inputs, 3 * width)
        self.from_state = nn.Linear(width, 3 * width)

    def forward(self, inputs: Tensor, state: tuple[Tensor]) -> tuple[Tensor]:
        (hidden,) = state
        sizes = [2 * self.width, self.width]
        gates, candidate = self.from_input(inputs).split(sizes, -1)
        own_gates, own_candidate = self.from_state(hidden).split(sizes, -1)
        reset, keep = (gates + own_gates).sigmoid().chunk(2, -1)
        candidate = (candidate + reset * own_candidate).tanh()
        return (candidate + keep * (hidden - candidate),)

    def candidate(self) -> tuple[Tensor, list[Tensor]]:
        rows = slice(2 * self.width, None)
        biases = [self.from_input.bias[rows], self.from_state.bias[rows]]
        return self.from_input.weight[rows], biases


@torch.no_grad()
def _keep_the_signals_size(cell: LSTMCell | GRUCell) -> None:
    """The gates start half open, so the candidate has to be about twice the size of its input."""
    weight, biases = cell.candidate()
    weight.copy_(torch.randn_like(weight) * 2 / weight.shape[1] ** 0.5)
    for bias in biases:
        bias.zero_()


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
    """`kind` names the stack of layers. `cell` builds one's cell from its input's width."""

    def __init__(
        self,
        kind: str,
        cell: Callable[[int], LSTMCell | GRUCell],
        input_shape: Shape,
        outputs: int,
        vocabulary: int | None,
        per_position: bool,
        width: int,
        depth: int,
        init: str,
    ) -> None:
        super().__init__()
        require_choice("model.init", init, ("default", "pytorch"))
        _, features = steps_and_features(input_shape, vocabulary, f"model={kind}")
        self.kind = kind
        self.per_position = per_position
        self.embed = nn.Embedding(vocabulary, width) if vocabulary else None
        widths = [width if vocabulary else features] + [width] * (depth - 1)
        cells = [cell(inputs) for inputs in widths]
        if init == "default" and depth > 2:  # under PyTorch's draw, the signal dies on its way up
            for each in cells:
                _keep_the_signals_size(each)
        self.add_module(kind, nn.Sequential(*map(Unrolled, cells)))
        self.fc = nn.Linear(width, outputs)

    def forward(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        steps = as_steps(inputs) if self.embed is None else self.embed(inputs)
        states = getattr(self, self.kind)(steps)
        return self.fc(states if self.per_position else at_last(states, attention_mask))


def lstm(
    input_shape: Shape,
    outputs: int,
    *,
    vocabulary: int | None = None,
    per_position: bool = False,
    width: Count = 128,
    depth: Depth = 1,
    peepholes: bool = False,
    init: str = "default",
) -> nn.Module:
    """Reads tokens, an image row by row, or a sequence of the shape (steps, features)."""
    cell = partial(LSTMCell, width=width, peepholes=peepholes)
    return Recurrent(
        "lstm", cell, input_shape, outputs, vocabulary, per_position, width, depth, init
    )


def gru(
    input_shape: Shape,
    outputs: int,
    *,
    vocabulary: int | None = None,
    per_position: bool = False,
    width: Count = 128,
    depth: Depth = 1,
    init: str = "default",
) -> nn.Module:
    """Reads what `lstm` reads."""
    cell = partial(GRUCell, width=width)
    return Recurrent(
        "gru", cell, input_shape, outputs, vocabulary, per_position, width, depth, init
    )
