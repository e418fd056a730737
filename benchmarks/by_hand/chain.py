"""A model cut into blocks, with one batch: what every hand-written pass works on."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Block = Callable[[Tensor], Tensor]


class Pass(NamedTuple):
    train: Callable[[], None]  # fills the gradients
    parameters: Sequence[Tensor] = ()  # those that an optimizer would step besides the model's
    feedback: Sequence[Tensor] = ()


class Chain:
    def __init__(self, model: nn.Module, x: Tensor, y: Tensor) -> None:
        self.model = model
        self.x = x
        self.y = y
        *self.blocks, self.output = _blocks_of(model)
        self.layers = [it for it in model.modules() if isinstance(it, nn.Linear | nn.Conv2d)]
        self.classes = len(self.layers[-1].weight)
        self.activations = [it for it in model.children() if isinstance(it, nn.Tanh | nn.ReLU)]
        plain = nn.Flatten | nn.Linear | nn.Tanh | nn.ReLU
        self.is_mlp = all(isinstance(it, plain) for it in model.children())

    @cached_property
    def examples(self) -> list[Tensor]:
        """An activity of each block, for its shape."""
        with torch.no_grad():
            return self.activities()

    def activities(self) -> list[Tensor]:
        """No gradient passes from one block to another."""
        activities = []
        x = self.x
        for block in self.blocks:
            activities.append(block(x))
            x = activities[-1].detach()
        return activities

    def logits(self) -> Tensor:
        h = self.x
        for block in self.blocks:
            h = block(h)
        return self.output(h)

    def loss(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, -2), self.y.flatten())

    def targets(self, like: Tensor) -> Tensor:
        return F.one_hot(self.y, self.classes).to(like.dtype)

    def error(self, logits: Tensor) -> Tensor:
        """N · e: the gradient of each row's own loss."""
        return logits.detach().softmax(-1) - self.targets(logits)


def apply_layer(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(layer, nn.Linear):
        return F.linear(x, weight, bias)
    return F.conv2d(x, weight, bias, layer.stride, layer.padding)


def parameters_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [weight for module in modules for weight in module.parameters()]


def pooling_for(h: Tensor) -> tuple[list[nn.Module], int]:
    """What makes a head's input of at most 2048 numbers from a map, and that input's width."""
    if h.ndim != 4:
        return [], h.shape[-1]
    side = h.shape[-1]
    while h.shape[1] * side**2 > 2048:
        side //= 2
    return [nn.AvgPool2d(h.shape[-1] // side), nn.Flatten()], h.shape[1] * side**2


def _blocks_of(model: nn.Module) -> list[Block]:
    """From one tap to the next. Inside a block, a hand-written loop uses backprop."""
    if not isinstance(model, nn.Sequential):
        halves = [half for block in model.blocks for half in (block.attention, block.mlp)]
        return [model.embed, *halves, _in_turn([model.norm, model.fc])]
    modules = list(model)
    weighted = [any(it.ndim > 1 for it in module.parameters()) for module in modules]
    starts = [place for place, is_weighted in enumerate(weighted) if is_weighted]
    if isinstance(modules[-3], nn.AdaptiveAvgPool2d):
        starts[-1] -= 2
    bounds = [0, *starts[1:], len(modules)]
    return [_in_turn(modules[start:end]) for start, end in itertools.pairwise(bounds)]


def _in_turn(modules: Iterable[nn.Module]) -> Block:
    def block(h: Tensor) -> Tensor:
        for module in modules:
            h = module(h)
        return h

    return block
