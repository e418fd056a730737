"""The kinds of layer: dense, convolutional, and those that a user describes."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn import grad

from fa_runner.errors import SetupError
from fa_runner.layers.base import Layer, MatrixLayer
from fa_runner.torch_compat import convolve, padding_of


class Linear(MatrixLayer):
    kind = "linear"

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        return inputs @ self.as_matrix(matrix)[0].T

    def input_gradient(self, delta: Tensor, shape: torch.Size, matrix: Tensor) -> Tensor:
        return delta @ self.as_matrix(matrix)[0]

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        return self.as_weight(self.output_rows(delta).mT @ self.input_rows(inputs))

    def noise_shape(self, rows: int) -> tuple[int, ...]:
        return rows, self.as_matrix(self.stored_weight).shape[-1]

    def input_rows(self, inputs: Tensor) -> Tensor:
        return inputs.reshape(1, -1, inputs.shape[-1])


class TransposedLinear(Linear):
    """Stores its weight as (inputs, outputs), as the `Conv1D` of Hugging Face's GPT-2 does."""

    kind = "linear, transposed"

    def as_matrix(self, weight: Tensor) -> Tensor:
        return weight.T[None]

    def as_weight(self, matrix: Tensor) -> Tensor:
        return matrix[0].T


class VectorLinear(Linear):
    """Has one output, and stores its weight as a vector."""

    kind = "linear, vector"

    def as_matrix(self, weight: Tensor) -> Tensor:
        return weight[None, None]


_INPUT_GRADIENTS = (grad.conv1d_input, grad.conv2d_input, grad.conv3d_input)
_WEIGHT_GRADIENTS = (grad.conv1d_weight, grad.conv2d_weight, grad.conv3d_weight)
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


class _Window(Layer):
    """`like` is a convolution with the same window, for a `module` that is none itself."""

    suffix = ""

    def __init__(self, name: str, module: Any, like: Any = None) -> None:
        super().__init__(name, module)
        self._conv = like or module
        self.rank = len(self._conv.kernel_size)
        self.groups = self._conv.groups
        self.kind = f"conv{self.rank}d{self.suffix}"
        self.channel_axis = -1 - self.rank


class Conv(_Window, MatrixLayer):
    @property
    def geometry(self) -> Hashable:
        conv = self._conv
        window = (conv.kernel_size, conv.stride, conv.dilation, conv.groups)
        return (*window, conv.padding, conv.padding_mode)

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        return convolve(self._conv, inputs, matrix)

    def input_gradient(self, delta: Tensor, shape: torch.Size, matrix: Tensor) -> Tensor:
        conv = self._conv
        if len(shape) == self.rank + 1:
            return self.input_gradient(delta[None], torch.Size((1, *shape)), matrix)[0]
        adjoint = _INPUT_GRADIENTS[self.rank - 1]
        if (padding := self._even_zeros()) is not None:
            return adjoint(shape, matrix, delta, conv.stride, padding, conv.dilation, conv.groups)
        padded, unpad = torch.func.vjp(self._padded, delta.new_zeros(shape))[:2]
        at_padded = adjoint(padded.shape, matrix, delta, conv.stride, 0, conv.dilation, conv.groups)
        return unpad(at_padded)[0]

    def weight_gradient(self, delta: Tensor, inputs: Tensor) -> Tensor:
        conv = self._conv
        if inputs.ndim == self.rank + 1:
            return self.weight_gradient(delta[None], inputs[None])
        window = conv.stride, 0, conv.dilation, conv.groups
        adjoint = _WEIGHT_GRADIENTS[self.rank - 1]
        return adjoint(self._padded(inputs), self.stored_weight.shape, delta, *window)

    def _even_zeros(self) -> list[int] | None:
        """The padding of each axis, if it is zeros and the same at both ends."""
        sides = padding_of(self._conv)
        is_even = sides[::2] == sides[1::2]
        return list(sides[::-2]) if is_even and self._conv.padding_mode == "zeros" else None

    def _padded(self, inputs: Tensor) -> Tensor:
        conv = self._conv
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        return F.pad(inputs, padding_of(conv), mode=mode)

    def input_rows(self, inputs: Tensor) -> Tensor:
        conv = self._conv
        patches = self._padded(inputs)
        if patches.ndim == self.rank + 1:
            patches = patches[None]
        windows = zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(windows, start=2):
            patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        # From (batch, channels, *positions, *kernel) to (batch, *positions, channels, *kernel).
        patches = patches.movedim(1, self.rank + 1)
        return patches.reshape(-1, self.groups, self.weight[0].numel()).transpose(0, 1)


class ConvTranspose(_Window):
    suffix = ", transposed"

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        conv = self._conv
        geometry = (conv.stride, conv.padding, conv.output_padding, conv.groups, conv.dilation)
        return _TRANSPOSED[self.rank - 1](inputs, matrix, None, *geometry)

    def input_gradient(self, delta: Tensor, shape: torch.Size, matrix: Tensor) -> Tensor:
        conv = self._conv
        window = conv.stride, conv.padding, conv.dilation, conv.groups
        gradient = _CONVOLUTIONS[self.rank - 1](delta, matrix, None, *window)
        # An `output_padding` that is not below the stride leaves further positions.
        return gradient[tuple(slice(size) for size in shape)]


class Description(NamedTuple):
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
