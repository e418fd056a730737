"""Convolutions in one, two and three dimensions."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn import grad

from fa_runner.layers.base import Layer, MatrixLayer
from fa_runner.torch_compat import convolve, padding_of

_INPUT_GRADIENTS = (
    grad.conv1d_input,
    grad.conv2d_input,
    grad.conv3d_input,
)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


class Conv(MatrixLayer):
    """`like` is a convolution with the same window, for a `module` that is none itself."""

    def __init__(self, name: str, module: Any, like: Any = None) -> None:
        super().__init__(name, module)
        self._conv = like or module
        self.rank = len(self._conv.kernel_size)
        self.kind = f"conv{self.rank}d"
        self.channel_axis = -1 - self.rank
        self.groups = self._conv.groups

    @property
    def geometry(self) -> Hashable:
        conv = self._conv
        window = (conv.kernel_size, conv.stride, conv.dilation, conv.groups)
        return (*window, conv.padding, conv.padding_mode)

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        return convolve(self._conv, inputs, matrix)

    def input_gradient(self, delta: Tensor, shape: torch.Size, matrix: Tensor) -> Tensor:
        conv = self._conv
        plain_padding = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
        if not plain_padding or len(shape) != self.rank + 2:
            return super().input_gradient(delta, shape, matrix)
        return _INPUT_GRADIENTS[self.rank - 1](
            shape, matrix, delta, conv.stride, conv.padding, conv.dilation, conv.groups
        )

    def input_rows(self, inputs: Tensor) -> Tensor:
        conv = self._conv
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        patches = F.pad(inputs, padding_of(conv), mode=mode)
        if patches.ndim == self.rank + 1:
            patches = patches[None]
        windows = zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(windows, start=2):
            patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        # From (batch, channels, *positions, *kernel) to (batch, *positions, channels, *kernel).
        patches = patches.movedim(1, self.rank + 1)
        return patches.reshape(-1, self.groups, self.weight[0].numel()).transpose(0, 1)


class ConvTranspose(Layer):
    def __init__(self, name: str, module: Any, like: Any = None) -> None:
        super().__init__(name, module)
        self._conv = like or module
        self.rank = len(self._conv.kernel_size)
        self.kind = f"conv{self.rank}d, transposed"
        self.channel_axis = -1 - self.rank

    def apply(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        conv = self._conv
        geometry = (conv.stride, conv.padding, conv.output_padding, conv.groups, conv.dilation)
        return _TRANSPOSED[self.rank - 1](inputs, matrix, None, *geometry)
