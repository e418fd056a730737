"""Opening up modules whose fused kernels hide their weights from hooks."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fa_runner.layers.base import Layer
from fa_runner.layers.linear import Linear
from fa_runner.torch_compat import has_hooks


class Projection(nn.Module):
    """Stands for one weight of `owner`, so that hooks can see it. It is no part of the model."""

    def __init__(self, owner: nn.Module, weight: str, bias: str | None) -> None:
        super().__init__()
        self.owner, self.weight_name, self.bias_name = owner, weight, bias

    @property
    def weight(self) -> Tensor:
        return getattr(self.owner, self.weight_name)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.owner, self.bias_name, None) if self.bias_name else None

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)


class ExposedForward(ABC):
    """Replaces a module's `forward` by the same arithmetic, done through `Projection`s."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module = name, module
        self.layers: list[Layer] = []
        self.projections: dict[str, nn.Module] = {}

    def expose(self, weight: str, bias: str | None) -> None:
        projection = self.projections[weight] = Projection(self.module, weight, bias)
        self.layers.append(Linear(f"{self.name}.{weight}".lstrip("."), projection))

    def install(self) -> None:
        self.module.forward = self

    def remove(self) -> None:
        del self.module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hooked = any(map(has_hooks, self.projections.values()))
        if hooked and torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...
