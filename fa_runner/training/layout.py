"""The memory layout that a model's images take. The data arrives in channels-last."""

from typing import Any

import torch
from torch import Tensor, nn

from fa_runner.config.settings import Settings


def channels_last_pays(settings: Settings) -> bool:
    """cuDNN gains from it on tensor cores, which float32 does not use."""
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    return not on_gpu or settings.precision != "fp32"


def choose_layout(model: nn.Module, *, may_call_view: bool, pays: bool = True) -> None:
    """Channels-last, where it pays and is safe."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if may_call_view or (convolutions and not pays) or any(map(_corrupts_memory, convolutions)):
        model.register_forward_pre_hook(_in_default_layout)
        return
    for convolution in convolutions:
        convolution.to(memory_format=torch.channels_last)


def _corrupts_memory(convolution: nn.Conv2d) -> bool:
    """In channels-last, the CPU backward pass of such a layer can crash (torch 2.14)."""
    narrow = convolution.in_channels // convolution.groups < 16
    return narrow and convolution.kernel_size == (1, 1) and max(convolution.stride) > 1


def _in_default_layout(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not args or not isinstance(args[0], Tensor) or args[0].ndim != 4:
        return None
    # `contiguous()` would leave a grey image with strides that pass for channels-last.
    return args[0].clone(memory_format=torch.contiguous_format), *args[1:]
