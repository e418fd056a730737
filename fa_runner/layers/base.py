"""What the rules and K-FAC need to know about a layer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.layers.calls import alias, first_input, show_hooks_to_compiler
from fa_runner.layers.weight_origin import FunctionalWeight


class Layer(ABC):
    """One weight, applied as a linear map z = W a + b. Hooks go on `module`."""

    kind: str
    channel_axis = -1
    native = True  # a module type that is known as a whole
    time_major = False  # rows that join batch and time go step by step
    routed = False  # each call has some of the batch's rows, in an order of its own
    steps = 0  # 1 if it is called once for each position in turn, and -1 if from the last

    def __init__(
        self, name: str, module: nn.Module, weight: str = "weight", bias: str | None = "bias"
    ) -> None:
        self.name = name
        self.module = module
        self._weight_name = weight
        self._bias_name = bias
        self.input_shape: tuple[int, ...] | None = None  # as the dry run saw it

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self._weight_name)

    @property
    def stored_weight(self) -> Tensor:
        """Has the weight's shape, type and device, and takes no arithmetic to get."""
        return self.weight

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.module, self._bias_name, None) if self._bias_name else None

    def parameters(self) -> list[Tensor]:
        return self.weight_parameters() + ([] if self.bias is None else [self.bias])

    def weight_parameters(self) -> list[Tensor]:
        """The weight, or the parameters from which it is computed."""
        return self.module.sources() if isinstance(self.module, FunctionalWeight) else [self.weight]

    @property
    def computed(self) -> bool:
        """Whether the weight is computed from parameters. `weight` is then the last one applied."""
        return isinstance(self.module, FunctionalWeight) and self.module.computed

    @property
    def weight_identity(self) -> Hashable:
        """Equal for layers that share their weight."""
        part = self.module.origin.part if isinstance(self.module, FunctionalWeight) else ()
        return frozenset(self.weight_parameters()), part, self.stored_weight.shape

    def as_last_called(self) -> "Layer":
        """The layer as its latest call had it. Only a routed layer differs from call to call."""
        return self

    @abstractmethod
    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        """The linear map, without the bias, with `matrix` in the weight's place."""

    def input_gradient(self, delta: Tensor, shape: torch.Size, matrix: Tensor) -> Tensor:
        """δ sent to an input of this shape through `matrix`."""
        # The map is linear, so its adjoint is the same at any input.
        pullback = torch.func.vjp(lambda a: self.apply(a, matrix), delta.new_zeros(shape))[1]
        return pullback(delta)[0]

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        pullback = torch.func.vjp(lambda w: self.apply(inputs, w), self.weight.detach())[1]
        return pullback(delta)[0]

    def noise_shape(self, rows: int) -> tuple[int, ...] | None:
        """The shape of an input that gives about this many rows, where that is known."""
        if self.input_shape is None:
            return None
        positions = math.prod(self.input_shape[1:]) // self.input_shape[self.channel_axis]
        return (math.ceil(rows / positions), *self.input_shape[1:])

    def check(self, inputs: Tensor, output: Tensor) -> None:  # noqa: B027
        """Raise if the module's real output shows that this description of it is wrong."""


class MatrixLayer(Layer):
    """A layer that multiplies rows of inputs by one matrix per group, so K-FAC can factor it."""

    groups = 1

    @property
    def geometry(self) -> Hashable:
        """Equal for two layers that cut the same rows out of the same tensor."""
        return ()

    @abstractmethod
    def input_rows(self, inputs: Tensor) -> Tensor:
        """Shape (groups, batch × positions, inputs of a group)."""

    def output_rows(self, delta: Tensor) -> Tensor:
        """Shape (groups, batch × positions, outputs of a group)."""
        channels = delta.shape[self.channel_axis]
        rows = delta.movedim(self.channel_axis, -1)
        return rows.reshape(-1, self.groups, channels // self.groups).transpose(0, 1)

    def as_matrix(self, weight: Tensor) -> Tensor:
        """Shape (groups, outputs of a group, inputs of a group)."""
        return weight.reshape(self.groups, weight.shape[0] // self.groups, -1)

    def as_weight(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(self.stored_weight.shape)


Listener = Callable[[Tensor], object]


class _Watch(torch.autograd.Function):
    """Unlike a tensor hook, this survives an in-place op on the output."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, listener: Listener) -> Tensor:
        ctx.listener = listener
        return alias(output)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor, None, None]:
        ctx.listener(delta)
        return delta, None, None


class Watcher:
    """Calls `on_call(layer, inputs, output)` at each call; what that returns is later given δ.

    Asking autograd for the gradient of `anchor` delivers every δ and computes no weight gradient.
    """

    def __init__(
        self, layers: list[Layer], on_call: Callable[[Layer, Tensor, Tensor], Listener | None]
    ) -> None:
        self.anchor = torch.zeros((), requires_grad=True)
        self._on_call = on_call
        self._layers = {layer.module: layer for layer in layers}
        self._handles: list[Any] = [
            module.register_forward_hook(self._hook, prepend=True, with_kwargs=True)
            for module in self._layers
        ]
        self._handles += show_hooks_to_compiler(self._layers)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @torch.compiler.disable
    def _hook(self, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        inputs = first_input(args, kwargs).detach()
        listener = self._on_call(self._layers[module], inputs, output)
        return output if listener is None else _Watch.apply(output, self.anchor, listener)
