"""Replacing a fused kernel by the same arithmetic, done by modules that hooks can see."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from fa_runner.layers.base import Layer
from fa_runner.layers.calls import is_watched, tensors_in
from fa_runner.layers.kinds import Linear
from fa_runner.torch_compat import function_modes


def is_parameter(module: nn.Module, name: str) -> bool:
    """Reading a computed weight may change the module, as spectral norm's iteration does."""
    if parametrize.is_parametrized(module, name):
        return False
    return isinstance(getattr(module, name, None), nn.Parameter)


class Projection(nn.Module):
    """Stands for one weight of `owner`, so that hooks can see it. It is no part of the model."""

    def __init__(self, owner: nn.Module, weight: str, bias: str | None) -> None:
        super().__init__()
        self.owner = owner
        self.weight_name = weight
        self.bias_name = bias

    @property
    def weight(self) -> Tensor:
        return getattr(self.owner, self.weight_name)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.owner, self.bias_name, None) if self.bias_name else None

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)


class UnfusedForward(ABC):
    """Replaces a module's `forward` by the same arithmetic, done through `Projection`s."""

    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.module = module
        self.layers: list[Layer] = []
        self.projections: dict[str, nn.Module] = {}
        self.overridden = False  # the module is of a subclass with its own `forward`
        self._computes = False

    def add_projection(self, weight: str, bias: str | None) -> Layer:
        """Adds a module for one weight. One that is computed is left to interception."""
        projection = self.projections[weight] = Projection(self.module, weight, bias)
        layer = Linear(f"{self.name}.{weight}".lstrip("."), projection)
        if is_parameter(self.module, weight):
            self.layers.append(layer)
        else:
            self._computes = True
        return layer

    def holds(self, tensors: Iterable[Tensor | None]) -> bool:
        """Whether these are the module's own parameters."""
        own = {id(parameter) for parameter in self.module.parameters()}
        return all(tensor is None or id(tensor) in own for tensor in tensors)

    def install(self) -> None:
        self.module.forward = self

    def remove(self) -> None:
        del self.module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and self._is_differentiated(args, kwargs):
            if self._computes and function_modes():
                with parametrize.cached():  # once for all steps, as the fused kernel has it
                    return self._opened(*args, **kwargs)
            if any(map(is_watched, self.projections.values())):
                return self._opened(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _is_differentiated(self, args: Any, kwargs: Any) -> bool:
        """A frozen module that no derivative passes has nothing to show to a hook."""
        if any(parameter.requires_grad for parameter in self.module.parameters()):
            return True
        inputs = tensors_in((args, kwargs))
        return any(x.requires_grad or unpack_dual(x).tangent is not None for x in inputs)

    def _opened(self, *args: Any, **kwargs: Any) -> Any:
        if self.overridden:
            return self.in_steps(type(self.module).forward, self.module, *args, **kwargs)
        return self.forward(*args, **kwargs)

    @torch.compiler.disable
    def in_steps(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward`, with this arithmetic in the fused kernel's place."""
        with _Rerouting(self):
            return forward(*args, **kwargs)

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def in_place_of(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of the unfused arithmetic, if `func` is this module's kernel, or None."""


class _Rerouting(TorchFunctionMode):
    """A subclass's `forward` runs as it is, until its base class comes to the fused kernel."""

    def __init__(self, unfused: UnfusedForward) -> None:
        super().__init__()
        self._unfused = unfused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._unfused.in_place_of(func, args, kwargs or {})
        return func(*args, **(kwargs or {})) if result is None else result
