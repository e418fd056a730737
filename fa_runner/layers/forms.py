"""The linear maps that functions compute, each with the layer that describes it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.layers.advice import pasteable
from fa_runner.layers.base import Layer
from fa_runner.layers.conv import Conv, ConvTranspose
from fa_runner.layers.linear import Linear, TransposedLinear, VectorLinear

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Dense:
    transposed: bool  # the weight is (inputs, outputs)

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.ndim == 1:
            return F.linear(inputs, weight[None], bias)
        return F.linear(inputs, weight.T if self.transposed else weight, bias)

    def layer(self, name: str, module: Any) -> Layer:
        if module.weight.ndim == 1:
            return VectorLinear(name, module)
        return (TransposedLinear if self.transposed else Linear)(name, module)


@dataclass(frozen=True)
class Convolution:
    rank: int
    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    groups: int
    output_padding: Sizes | None  # None unless it is transposed

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        function = f"conv{'' if self.output_padding is None else '_transpose'}{self.rank}d"
        return getattr(F, function)(inputs, weight, bias, **self._window())

    def layer(self, name: str, module: Any) -> Layer:
        plain = self.output_padding is None
        kind = getattr(nn, f"Conv{'' if plain else 'Transpose'}{self.rank}d")
        kernel = tuple(module.weight.shape[2:])
        like = kind(self.groups, self.groups, kernel, **self._window(), device="meta")
        return (Conv if plain else ConvTranspose)(name, module, like)

    def _window(self) -> dict[str, Any]:
        return {k: value for k, value in vars(self).items() if k != "rank" and value is not None}


@dataclass(frozen=True)
class Contraction:
    """Any other product: `einsum`, `tensordot`, or `matmul` with a stack of matrices."""

    function: str
    axes: Any  # einsum's equation, or tensordot's dims
    weight_first: bool

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        first, second = (weight, inputs) if self.weight_first else (inputs, weight)
        if self.function == "einsum":
            return torch.einsum(self.axes, first, second)
        if self.function == "tensordot":
            return torch.tensordot(first, second, self.axes)
        return first @ second

    def layer(self, name: str, module: Any) -> Layer:
        return _Contracted(name, module, self)


@dataclass(frozen=True)
class Routed:
    """A stack of matrices, of which the data chooses one for each row: a mixture of experts.

    Each call has its own choice, so the map comes with the call.
    """

    def layer(self, name: str, module: Any) -> Layer:
        return _RoutedLayer(name, module)


class _RoutedLayer(Layer):
    kind, routed = "linear, routed", True
    _route: Callable[..., Tensor]

    def as_last_called(self) -> Layer:
        called = copy.copy(self)
        called._route = self.module.route  # type: ignore[assignment]
        return called

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        return self._route(inputs, matrix, None)

    @torch.enable_grad()
    def input_gradient(self, delta: Tensor, shape: torch.Size, matrix: Tensor) -> Tensor:
        # Not by `torch.func`, which a library's own operator may not support.
        inputs = delta.new_zeros(shape, requires_grad=True)
        return torch.autograd.grad(self.apply(inputs, matrix), inputs, delta.contiguous())[0]

    def noise_shape(self, rows: int) -> tuple[int, ...]:
        raise _no_mirror(self, "which matrix a row of noise would meet")


class _Contracted(Layer):
    def __init__(self, name: str, module: nn.Module, form: Contraction) -> None:
        super().__init__(name, module)
        self.kind, self._form = form.function, form
        if form.function == "einsum" and "->" in form.axes:
            operands, output = form.axes.replace(" ", "").split("->")
            inputs = operands.split(",")[form.weight_first]
            made = [i for i, axis in enumerate(output) if axis not in inputs]
            if made and "." not in output[made[-1] :]:
                self.channel_axis = made[-1] - len(output)

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        return self._form(inputs, matrix, None)

    def noise_shape(self, rows: int) -> tuple[int, ...]:
        raise _no_mirror(self, f"which axes of its {self.kind} hold the samples")


def _no_mirror(layer: Layer, unknown: str) -> RuntimeError:
    return RuntimeError(
        f"WM cannot mirror '{layer.name}': {unknown} is not known. Give it another rule, as in "
        f"{pasteable('layers', {layer.name: 'FA'})}."
    )
