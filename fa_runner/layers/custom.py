"""Layer types that a user describes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.errors import SetupError
from fa_runner.layers.base import Layer


@dataclass(frozen=True)
class Description:
    linear_map: Callable[[Any, Tensor, Tensor], Tensor]
    weight: str
    bias: str | None
    channel_axis: int


REGISTERED: dict[type[nn.Module], Description] = {}


def register_layer(
    module_type: type[nn.Module],
    linear_map: Callable[[Any, Tensor, Tensor], Tensor],
    *,
    weight: str = "weight",
    bias: str | None = "bias",
    channel_axis: int = -1,
) -> None:
    """Let every rule reach the weight of `module_type`.

    `linear_map(module, inputs, weight)` is the module's forward pass without its bias. `weight`
    and `bias` name its parameters, and the bias is added along `channel_axis` of the output.
    """
    REGISTERED[module_type] = Description(linear_map, weight, bias, channel_axis)


class CustomLayer(Layer):
    def __init__(self, name: str, module: nn.Module, description: Description) -> None:
        super().__init__(name, module, description.weight, description.bias)
        self.kind = type(module).__name__
        self.channel_axis = description.channel_axis
        self._linear_map = description.linear_map
        if description.weight not in dir(module):
            raise SetupError(
                f"'{name}' has no parameter '{description.weight}'. "
                "Give its name as register_layer(..., weight=...)."
            )

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        return self._linear_map(self.module, inputs, matrix)

    @torch.no_grad()
    def check(self, inputs: Tensor, output: Tensor) -> None:
        mapped = self.apply(inputs, self.weight)
        expected = mapped
        if self.bias is not None:
            expected = mapped.movedim(self.channel_axis, -1) + self.bias
            expected = expected.movedim(-1, self.channel_axis)
        if not _close(expected, output) or not _close(self.apply(-inputs, self.weight), -mapped):
            raise SetupError(
                f"The map registered for {self.kind} is not linear, or does not give the output "
                f"of '{self.name}'. A layer is a linear map plus a bias, with no activation."
            )


def _close(first: Tensor, second: Tensor) -> bool:
    tolerance = max(1e-3, 4 * torch.finfo(second.dtype).eps)
    if first.shape != second.shape:
        return False
    return bool((first - second).norm() <= tolerance * second.norm())
