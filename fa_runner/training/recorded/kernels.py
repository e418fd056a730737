"""Quicker ways to do some of a recorded graph's operations on the CPU, equal up to rounding."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fa_runner.torch_compat import has_wide_onednn, without_onednn

aten = torch.ops.aten
_POOLING_BACKWARD = aten.max_pool2d_with_indices_backward.default
LEAST_NUMBERS = 2**14  # for fewer, the further calls would cost more than they save
# oneDNN takes about 10 µs to start. In that time PyTorch's own kernels do this much:
_MOST_GELU_NUMBERS = 2**15
_MOST_MULTIPLICATIONS = 2**18


def with_quicker_kernels(module: fx.GraphModule, for_compiler: bool = False) -> fx.GraphModule:
    for node in _large(module, aten.convolution_backward.default):
        if node.args[10][2]:
            # Pooling only moves a gradient about, so its sum can be taken where it is smaller.
            gradient = node.args[0]
            summed = gradient.args[0] if gradient.target is _POOLING_BACKWARD else gradient
            node.target = _convolution_backward
            node.args = (summed, *node.args)
    for node in _large(module, _POOLING_BACKWARD) if for_compiler else ():
        if _tiles(node.args[1].meta["val"], *node.args[2:6]):
            node.target = _pooling_backward
            node.args = node.args[:2]
    for node in () if for_compiler else _large(module, aten.tanh.default):
        values = node.args[0].meta["val"]
        is_plain = values.dtype == torch.float32 and values.is_contiguous()
        if is_plain and has_wide_onednn():
            node.target = _tanh
    for node in () if for_compiler else filter(_is_too_small_for_onednn, module.graph.nodes):
        node.target = _on_own_kernel(node.target)
    module.recompile()
    return module


def _large(module: fx.GraphModule, operation: Any) -> list[Any]:
    """The calls whose first argument is large, and on the CPU."""
    nodes: Any = module.graph.nodes
    firsts = {node: node.args[0].meta.get("val") for node in nodes if node.target is operation}
    known = ((node, first) for node, first in firsts.items() if first is not None)
    return [node for node, first in known if first.is_cpu and first.numel() >= LEAST_NUMBERS]


def _is_too_small_for_onednn(node: Any) -> bool:
    """Only a call that PyTorch would give to it can be."""
    result = node.meta.get("val")
    if not (isinstance(result, Tensor) and result.is_cpu and result.dtype == torch.float32):
        return False
    if node.target in (aten.gelu.default, aten.gelu_backward.default):
        return result.numel() <= _MOST_GELU_NUMBERS
    if node.target in (torch.mm, torch.addmm) and torch.get_float32_matmul_precision() == "medium":
        return result.numel() * len(node.args[-1].meta["val"]) <= _MOST_MULTIPLICATIONS
    return False


@functools.cache
def _on_own_kernel(operation: Any) -> Callable[..., Tensor]:
    def on_own_kernel(*args: Any, **kwargs: Any) -> Tensor:
        return without_onednn(operation, *args, **kwargs)

    return on_own_kernel


def _tanh(values: Tensor) -> Tensor:
    """oneDNN's is as exact as PyTorch's, and up to four times as quick."""
    return values.view(-1).to_mkldnn().tanh_().to_dense().view(values.shape)


def _convolution_backward(summed: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """oneDNN takes about as long over the bias's gradient as over the weight's."""
    *given, wanted = args
    of_input, of_weight, _ = aten.convolution_backward(*given, [*wanted[:2], False])
    if (rows := summed.movedim(1, -1)).is_contiguous():  # long rows are summed faster
        return of_input, of_weight, rows.flatten(1).sum(0).view(-1, rows.shape[-1]).sum(0)
    return of_input, of_weight, summed.flatten(2).sum((0, 2))


def _tiles(maps: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any) -> bool:
    is_plain = {*kernel, *stride} == {2} and not any(padding) and set(dilation) == {1}
    return is_plain and maps.ndim == 4 and not any(side % 2 for side in maps.shape[2:])


def _pooling_backward(gradient: Tensor, maps: Tensor) -> Tensor:
    """Of 2×2 max-pooling. Inductor's own scatters by indices, in another memory layout.

    Comparing a window's corners fuses with the operations around. The first of equal ones wins.
    """
    windows = maps.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    corners = [windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]
    largest = functools.reduce(torch.maximum, corners)
    winner = torch.full_like(corners[0], 3)
    for number in (2, 1, 0):
        winner = torch.where(corners[number] == largest, number, winner)
    numbers = torch.arange(4, dtype=maps.dtype).view(2, 1, 2, 1)
    winner, rows = (it[:, :, None, :, None] for it in (winner, gradient.permute(0, 2, 3, 1)))
    return torch.where(winner == numbers, rows, 0).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
