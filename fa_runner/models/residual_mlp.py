"""The residual MLP of Innocenti et al.'s μPC, whose signals keep their size at any depth."""

import math

from torch import Tensor, nn

from fa_runner.errors import SetupError, require_choice
from fa_runner.models.sequential import ACTIVATIONS, Chain, Shape
from fa_runner.options import Count, Depth


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.factor


class ResidualLayer(nn.Module):
    def __init__(self, width: int, activation: nn.Module, factor: float) -> None:
        super().__init__()
        self.act = activation
        self.fc = _standard_normal(width, width)
        self.factor = factor

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.add(self.fc(self.act(inputs)), alpha=self.factor)


def resmlp(
    input_shape: Shape,
    outputs: int,
    *,
    width: Count = 32,
    depth: Depth = 8,
    activation: str = "relu",
) -> Chain:
    """h = Wx / √D, then h ← h + Wφ(h) / √(width · depth), and at last Wφ(h) / width.

    `depth` counts all weight matrices, the first and the last too.
    """
    require_choice("model.activation", activation, ACTIVATIONS)
    if depth < 2:
        raise SetupError("model.depth counts resmlp's output layer too, so it must be 2 or more.")
    inputs = math.prod(input_shape)
    make_activation = ACTIVATIONS[activation]
    chain = Chain()
    chain.add_module("flatten", nn.Flatten())
    chain.add_module("scale1", Scale(inputs**-0.5))
    chain.add_module("fc1", _standard_normal(inputs, width))
    for index in range(2, depth):
        layer = ResidualLayer(width, make_activation(), (width * depth) ** -0.5)
        chain.add_module(f"block{index}", layer)
    chain.add_module("act", make_activation())
    chain.add_module("scale", Scale(1 / width))
    chain.add_module("fc", _standard_normal(width, outputs))
    return chain


def _standard_normal(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight)
    return layer
